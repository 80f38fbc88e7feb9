"""Applies data.transform to a row."""

from typing import Any

from kubetune_api.errors import InputError
from kubetune_trainer.data.readers.sources import RawRow
from kubetune_trainer.data.readers.text_files import TOO_DEEP
from kubetune_trainer.data.readers.values import Unreadable
from kubetune_trainer.inputs.user_code import UserFunction


class _Cells(dict[str, Any]):
    """A copy of a row for the function to change. A cell that has no text is an error only if it is asked for."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.unreadable = {name: cell for name, cell in row.items() if isinstance(cell, Unreadable)}
        super().__init__({name: _copy(cell) for name, cell in row.items() if name not in self.unreadable})

    def __missing__(self, name: str) -> Any:
        if name in self.unreadable:
            raise InputError(self.unreadable[name].reason)
        raise KeyError(name)


def transformed(transform: UserFunction, record: RawRow) -> dict[str, Any] | None:
    try:
        cells = _Cells(record.value)
    except RecursionError:
        raise InputError(f"{record.where}: {TOO_DEEP}") from None
    if (row := transform(record.where, cells)) is None:
        return None
    if not isinstance(row, dict) or not all(isinstance(name, str) for name in row):
        raise transform.wrong_result(record.where, row, "a dict of named fields, or None")
    return cells.unreadable | row


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return list(map(_copy, value)) if isinstance(value, list) else value
