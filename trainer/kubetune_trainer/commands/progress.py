"""Shows how far a command has come through its rows: a bar on a terminal, and a line now and then anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(what: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of rows that have just been done."""
    if sys.stderr.isatty():
        columns = (TextColumn(what), MofNCompleteColumn(), BarColumn(), TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(what, total=total, completed=done)
            yield lambda rows: bar.advance(task, rows)
        return
    last_line = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, last_line
        done += rows
        if done == total or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s rows", what, f"{done:,}/{total:,}" if total else f"{done:,}")

    yield advance
