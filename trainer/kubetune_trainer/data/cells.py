"""Reads one cell as the type that it must have. Text is never retyped."""

import json
from typing import Any

from kubetune_api.errors import InputError
from kubetune_trainer.data.files import MAX_ROW_CHARACTERS, TOO_LONG, Number, parse_json
from kubetune_trainer.data.tables import NamedClass

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def as_text(value: object, what: str) -> str:
    if isinstance(value, Number):
        return value.text
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise InputError(f"{what!r} must be text, but is {'null' if value is None else f'a {type(value).__name__}'}")
    if len(value) > MAX_ROW_CHARACTERS:
        raise InputError(TOO_LONG)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what!r} is not valid Unicode. Save the file as UTF-8") from None
    return value


def as_list(value: object, what: str) -> list[Any]:
    """A table can only hold a list as JSON text."""
    try:
        value = parse_json(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise InputError(f"{what!r} is text, but not a JSON list: {error.msg}") from None
    if not isinstance(value, list):
        raise InputError(f"{what!r} must be a list")
    return value


def as_integers(value: object, what: str) -> list[int]:
    numbers = as_list(value, what)
    if not set(map(type, numbers)) <= {int}:
        raise InputError(f"{what!r} must be a list of whole numbers")
    return numbers


def as_label(value: object, what: str) -> str:
    if isinstance(value, NamedClass):
        if value.name is None:
            raise InputError(f"{what!r} is {value:d}, which is none of its classes: the row has no label")
        return value.name
    if not (label := as_text(value, what).strip()):
        raise InputError(f"{what!r} is empty")
    return label


def as_boolean(value: object, what: str) -> bool:
    if (word := as_label(value, what).lower()) not in _TRUTH:
        raise InputError(f"{what!r} must be true or false, but is {word[:40]!r}")
    return _TRUTH[word]
