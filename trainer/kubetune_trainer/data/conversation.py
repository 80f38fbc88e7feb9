"""Every kind of prompt and reply becomes a conversation, so that a template has one shape to lay out."""

from dataclasses import dataclass, replace
from typing import Any

from kubetune_api.errors import InputError
from kubetune_trainer.data.cells import as_list, as_text
from kubetune_trainer.data.columns import Found

Message = dict[str, Any]

IMAGE = "<image>"
"""Stands in a message's text where an image goes."""

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """An assistant's message is trained unless its `weight` is 0. `images` lists those that its parts named."""
    tools: list[Any] | None = None

    @property
    def replies(self) -> list[int]:
        """The positions of the messages to train on."""
        return [at for at, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight") != 0]

    @property
    def prompt(self) -> str:
        return next((message["content"] for message in self.messages if message["role"] == "user"), "")

    def with_prompt(self, text: str) -> "Conversation":
        """With another text in the user's first message."""
        at = next((at for at, message in enumerate(self.messages) if message["role"] == "user"), None)
        if at is None:
            raise InputError("the conversation has no user message")
        changed = self.messages[at] | {"content": text}
        return replace(self, messages=[*self.messages[:at], changed, *self.messages[at + 1 :]])


def to_conversations(row: dict[str, Any], found: Found, details_heading: str) -> list[Conversation]:
    """One for each of the row's replies."""
    if found.messages:
        dialogues = [_messages(as_list(row[found.messages], found.messages))]
    else:
        prompt = _untrained(_turns(row, found.prompt, "user")) if found.prompt else []
        if details := _optional_text(row, found.details):
            prompt[-1]["content"] += details_heading + details
        replies = [_turns(row, column, "assistant") for column in found.replies]
        dialogues = _paired(prompt, *replies) if len(replies) == 2 else [prompt + replies[0]]
    system, tools = _optional_text(row, found.system), row[found.tools] if found.tools else None
    is_list = isinstance(tools, list) or str(tools).startswith("[")  # Otherwise the name means something else.
    conversations = []
    for messages in dialogues:
        if system and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        conversations.append(Conversation(messages, (as_list(tools, "tools") or None) if is_list else None))
        if not conversations[-1].replies:
            raise InputError("the conversation has no assistant message to train on")
    return conversations


def _paired(prompt: list[Message], chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """Two sides that are whole conversations bring their own prompt: all that they start with alike."""
    if chosen[0]["role"] == rejected[0]["role"] == "assistant":
        if not prompt:
            raise InputError("no column holds the prompt. Set data.columns.prompt")
        return [prompt + chosen, prompt + rejected]
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if not shared or {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
        raise InputError("the chosen and the rejected conversation must be the same up to a reply")
    return [_untrained(side[:shared]) + side[shared:] for side in (chosen, rejected)]


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _optional_text(row: dict[str, Any], column: str | None) -> str:
    text = "" if column is None or row[column] is None else as_text(row[column], column)
    return text if text.strip() else ""


def _turns(row: dict[str, Any], column: str, role: str) -> list[Message]:
    value = row[column]
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return _messages(value)
    return [{"role": role, "content": as_text(value, column)}]


def _messages(given: list[Any]) -> list[Message]:
    messages = []
    for number, message in enumerate(given, 1):
        if not isinstance(message, dict):
            raise InputError(f"message {number} must be an object with a role and a content")
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if str(role).lower() not in _ROLES:
            raise InputError(f"message {number} has the role {role!r}; expected one of {', '.join(_ROLES)}")
        rest = {key: value for key, value in message.items() if key not in ("from", "value") and value is not None}
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            if images := [_image_of(part) for part in content if _is_image(part)]:
                rest["images"] = images
            what = f"a part of message {number}"
            content = "".join(IMAGE if _is_image(part) else as_text(part.get("text"), what) for part in content)
        messages.append(rest | {"role": _ROLES[str(role).lower()], "content": as_text(content, f"message {number}")})
    return messages


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url")


def _image_of(part: dict[str, Any]) -> object:
    """None where the part only holds a place for one from the image column."""
    return next((part[key] for key in ("image", "image_url", "path", "url") if part.get(key)), None)
