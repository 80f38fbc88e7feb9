"""The scorers that compare a reply's text with the expected one."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# A minus after a digit or a letter is a hyphen or a subtraction. Commas belong to a number only between thousands.
_NUMBER = re.compile(r"((?<![\w)])[-\u2212][$€£]?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def _number(text: str) -> tuple[str, Decimal]:
    return "number", Decimal(text)  # So 1 equals 1.0, and not true.


JSON = json.JSONDecoder(parse_int=_number, parse_float=_number)
"""Gives values that are equal where the JSON values are."""


def comparable(value: object) -> Any:
    return JSON.decode(json.dumps(value))


def last_number(text: str) -> Decimal | None:
    if not (found := _NUMBER.findall(text)):
        return None
    sign, digits = found[-1]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def _numeric_match(reply: str, expected: str) -> bool:
    return (number := last_number(reply)) is not None and number == last_number(expected)


def _json_match(reply: str, expected: str) -> bool:
    try:
        return bool(JSON.decode(reply.strip()) == JSON.decode(expected.strip()))
    except (ValueError, ArithmeticError, RecursionError):
        return False


def _chrf(reply: str, expected: str) -> float:
    from sacrebleu.metrics.chrf import CHRF  # It is slow to import.

    return float(CHRF().sentence_score(reply, [expected]).score) / 100


COMPARISONS: dict[str, Callable[[str, str], float]] = {
    "exactMatch": lambda reply, expected: reply.strip() == expected.strip(),
    "contains": lambda reply, expected: expected.strip() in reply,
    "numericMatch": _numeric_match,
    "jsonMatch": _json_match,
    "chrf": _chrf,
}
