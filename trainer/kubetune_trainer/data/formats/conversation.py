"""Turns every kind of prompt and reply into a conversation, so that a template has one shape to render."""

import re
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from kubetune_api.errors import InputError
from kubetune_trainer.data.formats.cells import as_list, as_object, as_text
from kubetune_trainer.data.formats.columns import ColumnMap
from kubetune_trainer.data.formats.messages import Message, read_messages
from kubetune_trainer.data.formats.tool_calls import function_of, read_tools

_NO_PROMPT = "no column holds the prompt, and the two sides do not begin alike. Set data.columns.prompt"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """The row's own, for the chat template."""

    @property
    def replies(self) -> list[int]:
        """The positions of the messages to train on."""
        return [at for at, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight") != 0]

    @property
    def prompt(self) -> str:
        return next((message["content"] for message in self.messages if message["role"] == "user"), "")

    @property
    def calls_each_tool(self) -> bool:
        called = [function_of(call)["name"] for message in self.messages for call in message.get("tool_calls", ())]
        functions = [function_of(tool) for tool in self.tools or ()]
        return all(isinstance(function, dict) and function.get("name") in called for function in functions)

    def with_prompt(self, text: str) -> "Conversation":
        """Return a copy with another text in the user's first message."""
        at = next((at for at, message in enumerate(self.messages) if message["role"] == "user"), None)
        if at is None:
            raise InputError("the conversation has no user message")
        return self.with_message(at, self.messages[at] | {"content": text})

    def with_message(self, at: int, message: Message) -> "Conversation":
        return replace(self, messages=[*self.messages[:at], message, *self.messages[at + 1 :]])

    def before(self, at: int) -> "Conversation":
        return replace(self, messages=self.messages[:at])


@dataclass(frozen=True)
class ConversationReader:
    details_heading: str
    trains_prompts: bool
    needs_replies: bool = True

    def read(self, row: dict[str, Any], found: ColumnMap) -> list[Conversation]:
        """Read a row as one conversation, or as the chosen and the rejected one."""
        if found.is_pair:
            dialogues = _paired(self._prompt(row, found), *self._sides(row, found))
        elif found.messages:
            dialogues = [self._messages(row, found.messages)]
        elif self.needs_replies or (found.replies and row[found.replies[0]] not in (None, "")):
            dialogues = [self._prompt(row, found) + self._turns(row[found.replies[0]], found.replies[0], "assistant")]
        else:
            dialogues = [self._prompt(row, found)]
        roles = [{message["role"] for message in messages} for messages in dialogues]
        if self.needs_replies and not all("assistant" in present for present in roles):
            raise InputError("the conversation has no assistant message to train on")
        if not self.needs_replies and not all(present - {"assistant"} for present in roles):
            raise InputError("the conversation has no prompt")
        system = _optional_text(row, found.system)
        tools = read_tools(row[found.tools], found.tools) if found.tools else None
        variables = as_object(row[found.variables] or {}, found.variables) if found.variables else {}
        return [Conversation(_with_system(messages, system), tools or None, variables) for messages in dialogues]

    def _prompt(self, row: dict[str, Any], found: ColumnMap) -> list[Message]:
        """Read all that comes before the reply. Of that, only the replies in an instruction's `history` are trained."""
        if found.messages:
            return _untrained(self._messages(row, found.messages))
        prompt = _untrained(self._turns(row[found.prompt], found.prompt, "user")) if found.prompt else []
        if details := _optional_text(row, found.details):
            prompt[-1]["content"] += self.details_heading + details
        history = self._history(row, found.history) if found.history else []
        return (_untrained(history) if found.is_pair else history) + prompt

    def _sides(self, row: dict[str, Any], found: ColumnMap) -> list[list[Message]]:
        if len(found.replies) == 2:
            return [self._turns(row[column], column, "assistant") for column in found.replies]
        (column,) = found.replies
        if not isinstance(both := row[column], list) or len(both) != 2:
            raise InputError(
                f"no column holds the chosen reply, and {column!r} is no list of the chosen and the rejected one. "
                "Set data.columns, such as {prompt: question, chosen: good, rejected: bad}"
            )
        return [self._turns(side, column, "assistant") for side in both]

    def _history(self, row: dict[str, Any], column: str) -> list[Message]:
        earlier = as_list(row[column], column)
        if all(isinstance(message, dict) for message in earlier):
            return read_messages(earlier, self.trains_prompts)
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
            raise InputError(f"{column!r} must be a list of pairs, each a prompt and its reply")
        turns = (turn for pair in earlier for turn in zip(("user", "assistant"), pair, strict=True))
        return [{"role": role, "content": as_text(text, column)} for role, text in turns]

    def _messages(self, row: dict[str, Any], column: str) -> list[Message]:
        return read_messages(as_list(row[column], column), self.trains_prompts)

    def _turns(self, value: object, column: str, role: str) -> list[Message]:
        if isinstance(value, dict) and value.keys() & {"role", "from"}:
            value = [value]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return read_messages(value, self.trains_prompts)
        return [{"role": role, "content": as_text(value, column)}]


def _paired(prompt: list[Message], chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """Build a pair's two conversations. Sides that are whole conversations or texts share their common start."""
    if chosen[0]["role"] == rejected[0]["role"] == "assistant":
        if prompt:
            return [prompt + chosen, prompt + rejected]
        common = _common_words(chosen[0]["content"], rejected[0]["content"])
        return [
            [{"role": "user", "content": common}, first | {"content": first["content"][len(common) :]}, *rest]
            for first, *rest in (chosen, rejected)
        ]
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if not shared or {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
        raise InputError("the chosen and the rejected conversation must be the same up to a reply")
    said = "".join(message["content"] for message in chosen[:shared])
    lacking = [message for message in prompt if message["content"].strip() not in said]
    if lacking and (chosen[0]["role"] == "system" or any(message["role"] != "system" for message in lacking)):
        raise InputError("the prompt is not the one with which the chosen and the rejected conversation begin")
    return [lacking + _untrained(side[:shared]) + side[shared:] for side in (chosen, rejected)]


def _common_words(one: str, other: str) -> str:
    """Return the common start of two texts, short of the word in which they differ and the space before it."""
    common = commonprefix([one, other])  # noqa: RUF071 (by character, as meant)
    if spaced := re.match(r"(.*\S)\s", common, re.DOTALL):
        return spaced[1]
    if common.isascii():  # Some scripts put no spaces between words.
        raise InputError(_NO_PROMPT)
    return common


def _with_system(messages: list[Message], system: str) -> list[Message]:
    own = [message["content"] for message in messages if message["role"] == "system"]
    if system and own and system.strip() not in map(str.strip, own):
        raise InputError("the system column and the conversation's system message differ. Keep one of them")
    return [{"role": "system", "content": system}, *messages] if system and not own else messages


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _optional_text(row: dict[str, Any], column: str | None) -> str:
    text = "" if column is None or row[column] is None else as_text(row[column], column)
    return text if text.strip() else ""
