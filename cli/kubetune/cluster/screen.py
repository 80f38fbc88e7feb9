"""Progress bars on a terminal; plain lines anywhere else. All of it goes to standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console
from rich.filesize import decimal

from kubetune_api.text import printable


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)  # Looked up each time: a bar stands in for the stream.


def bar(*columns: progress.ProgressColumn) -> progress.Progress:
    return progress.Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


@contextmanager
def transferring(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    say(f"{verb} {decimal(total)}")
    with bar(progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()) as shown:
        yield partial(shown.advance, shown.add_task(verb, total=total))
