"""Every kind of row becomes a conversation, so that a template has one shape to lay out."""

import json
from dataclasses import dataclass
from typing import Any

from kubetune_api.errors import InputError
from kubetune_api.spec.data import Columns
from kubetune_trainer.data.columns import find_columns
from kubetune_trainer.data.files import MAX_ROW_CHARACTERS, Number

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """An assistant's message is trained unless its `weight` is 0."""
    tools: list[Any] | None = None

    @property
    def replies(self) -> list[int]:
        """The positions of the messages to train on."""
        return [at for at, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight") != 0]


def to_conversation(row: object, wanted: Columns, details_heading: str) -> Conversation:
    if not isinstance(row, dict):
        raise InputError("a row must be an object with named fields")
    found = find_columns(wanted, tuple(name for name in row if name != "messages" or row[name] is not None))
    if found.messages:
        messages = _messages(_decoded(row[found.messages], found.messages))
    else:
        prompt: list[Message] = [message | {"weight": 0} for message in _turns(row, found.prompt, "user")]
        if details := _optional_text(row, found.details):
            prompt[-1]["content"] += details_heading + details
        messages = prompt + _turns(row, found.completion, "assistant")
    if (system := _optional_text(row, found.system)) and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    tools = row[found.tools] if found.tools else None
    is_list = isinstance(tools, list) or str(tools).startswith("[")  # Otherwise the name means something else.
    conversation = Conversation(messages, (_decoded(tools, "tools") or None) if is_list else None)
    if not conversation.replies:
        raise InputError("the conversation has no assistant message to train on")
    return conversation


def _optional_text(row: dict[str, Any], column: str | None) -> str:
    text = "" if column is None or row[column] is None else _text(row[column], column)
    return text if text.strip() else ""


def _turns(row: dict[str, Any], column: str, role: str) -> list[Message]:
    value = row[column]
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return _messages(value)
    return [{"role": role, "content": _text(value, column)}]


def _decoded(value: object, column: str) -> list[Any]:
    """A list, which a table can only hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise InputError(f"{column!r} is text, but not a JSON list: {error.msg}") from None
    if not isinstance(value, list):
        raise InputError(f"{column!r} must be a list")
    return value


def _messages(given: list[Any]) -> list[Message]:
    messages = []
    for number, message in enumerate(given, 1):
        if not isinstance(message, dict):
            raise InputError(f"message {number} must be an object with a role and a content")
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if str(role).lower() not in _ROLES:
            raise InputError(f"message {number} has the role {role!r}; expected one of {', '.join(_ROLES)}")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(_text(part["text"], f"message {number}") for part in content)
        rest = {key: value for key, value in message.items() if key not in ("from", "value") and value is not None}
        messages.append(rest | {"role": _ROLES[str(role).lower()], "content": _text(content, f"message {number}")})
    return messages


def _text(value: object, what: str) -> str:
    if isinstance(value, Number):
        return value.text
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise InputError(f"{what!r} must be text, but is {'null' if value is None else f'a {type(value).__name__}'}")
    if len(value) > MAX_ROW_CHARACTERS:
        raise InputError(f"a row may have at most {MAX_ROW_CHARACTERS:,} characters")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what!r} is not valid Unicode. Save the file as UTF-8") from None
    return value
