"""Reads the tool calls in a generated reply, in the forms that chat templates write them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from kubetune_trainer.scoring.comparisons import JSON, comparable

Call = tuple[str | None, Any]

_FUNCTION = re.compile(r'<(?:function=|invoke name=")([^<>"\s]+)"?>(.*?)</(?:function|invoke)>', re.DOTALL)
_PARAMETER = re.compile(r'<parameter(?:=| name=")([^<>"]+)"?>(.*?)</parameter>', re.DOTALL)


def has_these_calls(reply: str, expected: Sequence[dict[str, Any]]) -> bool:
    """Whether the reply makes the expected calls, in any order, and no others."""
    wanted: list[Call] = [(call["name"], comparable(call["arguments"])) for call in expected]
    made = list(_tagged_calls(reply, expected)) or list(_json_calls(reply, [call["name"] for call in expected]))
    return len(made) == len(wanted) and all(made.count(call) == wanted.count(call) for call in wanted)


def _tagged_calls(reply: str, expected: Sequence[dict[str, Any]]) -> Iterator[Call]:
    """Read calls that have a tag for each argument. A text has no quotes there, so the expected type decides."""
    texts = {(c["name"], key) for c in expected for key, value in c["arguments"].items() if isinstance(value, str)}
    for name, body in _FUNCTION.findall(reply):
        arguments = {key: value.strip("\n") for key, value in _PARAMETER.findall(body)}
        for key, value in arguments.items():
            if (name, key) not in texts:
                with suppress(ValueError, ArithmeticError, RecursionError):
                    arguments[key] = JSON.decode({"True": "true", "False": "false", "None": "null"}.get(value, value))
        yield name, arguments or next((found for _, found in _json_objects(body)), {})


def _json_calls(reply: str, names: list[str]) -> Iterator[Call]:
    """Read objects with a name and arguments, or else objects that are arguments and come after the name."""
    for before, found in _json_objects(reply):
        if isinstance(found.get("name"), str) and (keys := found.keys() & {"arguments", "parameters"}):
            arguments = found[min(keys)]
            if isinstance(arguments, str):
                arguments = next((inner for _, inner in _json_objects(arguments)), None)
            yield found["name"], arguments
        elif before.strip():
            yield (
                next((name for name in names if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", before)), None),
                found,
            )


def _json_objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each outermost JSON object, with the text since the last."""
    end = at = 0
    while (at := text.find("{", at)) >= 0:
        try:
            found, after = JSON.raw_decode(text, at)
        except (json.JSONDecodeError, ArithmeticError, RecursionError):
            at += 1
        else:
            yield text[end:at], found
            end = at = after
