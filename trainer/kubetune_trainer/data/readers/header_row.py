"""Finds the header of a CSV file or a worksheet, under any title. A row of data is never taken for it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from kubetune_api.errors import InputError

_MAX_TITLE_LINES = 20

Cells = tuple[str, ...]
HeaderCheck = Callable[[Cells], object] | None
"""Raises an `InputError` unless the task finds its columns among these names. With none, any line will do."""


@dataclass(frozen=True)
class Line:
    number: int
    cells: dict[str, Cells]
    """Under each separator that it may have, as far as the last cell that is filled."""
    spaced: frozenset[str] = frozenset()
    """The separators that a space always follows, as in prose."""

    @property
    def is_blank(self) -> bool:
        return not all(self.cells.values())

    def is_as_wide_as(self, header: Cells, separator: str) -> bool:
        others = (cells for other, cells in self.cells.items() if other not in self.spaced and len(cells) > 1)
        return max(map(len, (self.cells[separator], *others))) >= len(header)

    def is_prose(self) -> bool:
        return all(len(cells) < 2 or separator in self.spaced for separator, cells in self.cells.items())


def trimmed(cells: Iterable[str]) -> Cells:
    kept = list(cells)
    while kept and not kept[-1].strip():
        kept.pop()
    return tuple(kept)


def is_repeat(cells: Iterable[str], header: Cells) -> bool:
    """Return whether a row repeats the header, as in tables that were concatenated."""
    return len(header) > 1 and _names(cells) == _names(header)


def find_header(lines: Iterable[Line], name: str, unit: str, check: HeaderCheck) -> tuple[Line, str]:
    """Return the first line that `check` accepts, and its separator. No later line is taken from `lines`."""
    above: list[Line] = []
    refusals: list[tuple[Line, int, str]] = []

    def likeliest(among: list[Line]) -> tuple[int, str]:
        line, _, reason = max((refusal for refusal in refusals if refusal[0] in among), key=lambda refusal: refusal[1])
        return line.number, f"{name}, {unit} {line.number}: {reason}"

    if not check:
        if not (first := next((line for line in lines if not line.is_blank), None)):
            raise InputError(f"{name} is empty")
        return first, max(first.cells, key=lambda separator: len(first.cells[separator]))
    for line in islice(lines, _MAX_TITLE_LINES):
        for separator, cells in line.cells.items():
            try:
                check(cells)
            except InputError as refusal:
                refusals.append((line, len(cells), str(refusal)))
                continue
            if rivals := _possible_headers(above, line, separator):
                number, message = likeliest(rivals)
                raise InputError(f"{message}. If the header is {unit} {line.number}, delete {unit} {number}")
            return line, separator
        above.append(line)
    raise InputError(likeliest(above)[1] if not all(line.is_blank for line in above) else f"{name} is empty")


def _possible_headers(above: list[Line], header: Line, separator: str) -> list[Line]:
    """List the lines above that could be the header of a table in which `header` is a row.

    A title is narrower than the table. One that is not, as for a comma in it, must read as prose and stand apart.
    """
    wide = [line for line in above if not line.is_blank and line.is_as_wide_as(header.cells[separator], separator)]
    is_title = len(wide) == 1 and wide[0].is_prose() and above[-1].is_blank and separator not in header.spaced
    return [] if is_title else wide


def _names(cells: Iterable[str]) -> list[str]:
    return [name for cell in cells if (name := cell.strip())]
