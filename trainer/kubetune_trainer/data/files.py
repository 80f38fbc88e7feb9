"""Reads text formats. `datasets` would retype their cells: 007 to 7, NA to null, 2024-01-05 to a date."""

import csv
import gzip
import json
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Self

from kubetune_api.errors import InputError

MAX_ROW_CHARACTERS = 2**24
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 20
_QUOTING = 'Write a cell that starts with a quote as a spreadsheet does ("""Yes,"" she said."), or use JSONL'

Located = tuple[str, Any]
"""A row, after the words that say where it stands: `train.jsonl, line 3`."""


class Number(float):
    """A JSON number that remembers how it was written, so that 1.50 reaches the model as 1.50."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def read_json(path: Path, name: str) -> Iterator[Located]:
    """One JSON array of rows, or a row on each line."""
    with _open(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            rows = _parse(file.read(), name, first_line=1)
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
            return
    for number, line in enumerate(_lines(path, name), 1):
        if line.strip():
            yield f"{name}, line {number}", _parse(line.rstrip("\n"), name, first_line=number)


def read_table(path: Path, name: str, check_header: Callable[[tuple[str, ...]], object]) -> Iterator[Located]:
    """CSV or TSV. The header is the first line that `check_header` accepts, under whichever separator."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(path, name)
    header_line, separator, spaced, header = _find_header(lines, name, check_header)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    where = f"{name}, line {header_line + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise InputError(
                        f"{where}: {len(cells)} cells, but the header has {len(header)}. "
                        f"A cell that holds {separator!r} or a line break needs double quotes"
                    )
                if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise InputError(f"{where}: a quote at the start of a cell takes in the next row. {_QUOTING}")
                yield where, dict(zip(header, cells, strict=False))
            where = f"{name}, line {header_line + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{where}: wrong quoting: {error}. {_QUOTING}") from None


def _find_header(
    lines: Iterator[str], name: str, check: Callable[[tuple[str, ...]], object]
) -> tuple[int, str, bool, tuple[str, ...]]:
    """Its line, its separator, whether a space follows each separator, and its names."""
    refusals = []
    for number, line in zip(range(1, _MAX_TITLE_LINES + 1), lines, strict=False):
        for separator in _SEPARATORS:
            header = list(chain(*csv.reader([line], delimiter=separator, skipinitialspace=True)))
            while header and not header[-1].strip():
                header.pop()
            try:
                check(tuple(header))
            except InputError as refusal:
                refusals.append((len(header), f"{name}, line {number}: {refusal}"))
            else:
                return number, separator, 0 < line.count(separator) == line.count(f"{separator} "), tuple(header)
    raise InputError(max(refusals, key=lambda refusal: refusal[0])[1] if refusals else f"{name} is empty")


def _open(path: Path) -> Any:
    return (gzip.open if path.suffix.lower() == ".gz" else open)(
        path, "rt", encoding="utf-8-sig", errors="surrogateescape"
    )


def _lines(path: Path, name: str) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(f"{name}, line {number}: a row may have at most {MAX_ROW_CHARACTERS:,} characters")
            try:
                line.encode()
            except UnicodeEncodeError:
                raise InputError(f"{name}, line {number}: this is not UTF-8. Save the file as UTF-8") from None
            yield line


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text, parse_float=Number, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {first_line + error.lineno - 1}: not JSON ({error.msg}: column {error.colno}). "
            "Expected one object on each line, or one array of objects"
        ) from None
