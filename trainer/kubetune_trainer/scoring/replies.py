"""Turns a generated reply's tokens into the texts that scorers read."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from kubetune_api.errors import InputError
from kubetune_trainer.data.formats.conversation import Conversation
from kubetune_trainer.data.rows import Integers
from kubetune_trainer.data.templates.base import Template, stop_ids
from kubetune_trainer.scoring.tool_calls import has_these_calls

_THOUGHT, _ANSWER = "Some thought", "Some answer"
_CALL = {"name": "look_up", "arguments": {"word": "kite", "count": 2}}
_PARAMETERS = {"word": {"type": "string", "description": "A word"}, "count": {"type": "integer", "description": "N"}}
_TOOL = {"name": "look_up", "description": "Looks up", "parameters": {"type": "object", "properties": _PARAMETERS}}


class ReplyReader:
    def __init__(self, tokenizer: Any, template: Template) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.stop_ids = stop_ids(tokenizer, template)
        special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = special - set(tokenizer.convert_tokens_to_ids(list(template.inner_tokens))) | set(self.stop_ids)

    def is_cut(self, reply: Integers) -> bool:
        return reply[-1] not in self.stop_ids

    def text(self, reply: Integers) -> str:
        """Decode all that the model wrote. Of special tokens, only those that the template puts in a reply stay."""
        return str(self._tokenizer.decode([id_ for id_ in reply.tolist() if id_ not in self._hidden]))

    def marked_text(self, reply: Integers) -> str:
        return str(self._tokenizer.decode([id_ for id_ in reply.tolist() if id_ not in self.stop_ids]))

    def answer(self, text: str) -> str:
        """Leave out the reasoning, and the markers with which the template opens an answer."""
        for marker in self._answer_markers:
            text = text.rpartition(marker)[2]
        return text

    def require_readable_calls(self, field: str) -> None:
        """Refuse a template whose own calls would not be recognised, since every reply would then score 0."""
        message = {"content": "", "tool_calls": [{"type": "function", "function": _CALL}]}
        if not has_these_calls(self._written(message, [{"type": "function", "function": _TOOL}]), [_CALL]):
            raise InputError(f"{field}: toolCall cannot read the calls that this template writes. Use type python")

    @cached_property
    def _answer_markers(self) -> list[str]:
        reasoned = self._written({"content": _ANSWER, "reasoning_content": _THOUGHT}).partition(_THOUGHT)[2]
        texts = (reasoned, self._written({"content": _ANSWER}))
        return [marker for text in texts if _ANSWER in text and (marker := text.partition(_ANSWER)[0].strip())] + [
            "</think>"
        ]

    def _written(self, reply: dict[str, Any], tools: list[Any] | None = None) -> str:
        """Return what the model would be trained to write for a reply, or nothing if the template refuses it."""
        conversation = Conversation([{"role": "user", "content": "Hello"}, {"role": "assistant"} | reply], tools)
        with suppress(InputError):
            return next(self._template.turns(conversation)).reply
        return ""
