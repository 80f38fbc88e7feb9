"""Progress bars on a terminal; plain lines anywhere else. Only tables go to standard output."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from kubetune_api.text import printable

_UNLIMITED_WIDTH = 100_000


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)  # Looked up each time: a bar stands in for the stream.


def as_figures(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in values.items() if name != "perplexity")


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """Print rows by their headings, less the columns that are empty. No cell is cut, and none is read as markup."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(row[heading])) for heading in headings))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def bar(*columns: progress.ProgressColumn) -> progress.Progress:
    return progress.Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


@contextmanager
def transferring(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    say(f"{verb} {decimal(total)}")
    with bar(progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()) as shown:
        yield partial(shown.advance, shown.add_task(verb, total=total))
