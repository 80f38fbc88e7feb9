"""The tokenizer's own chat template.

Few templates mark the assistant's text, and some rewrite earlier turns, so neither a search for the reply nor a
render of the turns so far finds it. Instead the whole conversation is rendered again with one reply swapped for a
marker: the reply is where the two renders differ.
"""

import re
from datetime import date
from functools import cache
from os.path import commonprefix
from typing import Any

import jinja2

from kubetune_api.errors import InputError
from kubetune_trainer.data.conversation import IMAGE, Conversation, Message
from kubetune_trainer.data.templates.base import Piece

_MARKER = "kubetune0marker0f7c1"
_ADVICE = "Set data.template to plain or alpaca, or model.tokenizer to one with another chat template"


class ChatTemplate:
    name = "chat"
    details_heading = "\n\n"

    def __init__(self, tokenizer: Any, in_parts: bool = False) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"data.template: the tokenizer has no chat template. {_ADVICE}")
        self._tokenizer, self._in_parts = tokenizer, in_parts
        self.first_ids: list[int] = []
        self.jinja: str = tokenizer.get_chat_template()
        tokens = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        _, tail = self._around(Conversation([{"role": "user", "content": "Hi"}, {"role": "assistant"}]), 1)
        end = self._end_of_turn.match(tail)
        self._closes_turns = end is not None
        self.stop_token: str = end[1] if end else tokenizer.eos_token

    def lay_out(self, conversation: Conversation) -> list[Piece]:
        messages = list(conversation.messages)
        for at in conversation.replies:  # a reply that brings its own end would end twice
            content = messages[at]["content"].removesuffix(self.stop_token).removesuffix(self._tokenizer.eos_token)
            messages[at] = messages[at] | {"content": content}
        conversation = Conversation(messages, conversation.tools)
        text = self._render(messages, conversation.tools)
        spans = [self._span(conversation, at, text) for at in conversation.replies]
        if not self._closes_turns:
            start, end = spans[-1]
            text, spans[-1] = text[:end] + self.stop_token, (start, end + len(self.stop_token))
        return [Piece(text, spans)]

    def _span(self, conversation: Conversation, at: int, text: str) -> tuple[int, int]:
        head, tail = self._around(conversation, at)
        start, end = len(commonprefix([head, text])), len(text) - len(tail)  # noqa: RUF071 (by character, as meant)
        if not text.endswith(tail) or end < start or self.stop_token in head[start:]:
            raise InputError(f"the chat template changes other turns along with message {at + 1}. {_ADVICE}")
        end_of_turn = self._end_of_turn.match(text, end) if self._closes_turns else None
        return start, end_of_turn.end() if end_of_turn else end

    def _around(self, conversation: Conversation, at: int) -> tuple[str, str]:
        """The text before and after one reply."""
        messages = list(conversation.messages)
        messages[at] = {"role": "assistant", "content": _MARKER}
        parts = self._render(messages, conversation.tools).split(_MARKER)
        if len(parts) != 2:
            raise InputError(f"the assistant's replies cannot be found in what the chat template writes. {_ADVICE}")
        return parts[0], parts[1]

    def _render(self, messages: list[Message], tools: list[Any] | None) -> str:
        template = _undated(self._tokenizer.get_chat_template(tools=tools))
        if self._in_parts:
            messages = [message | {"content": _parts(message["content"])} for message in messages]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tools, chat_template=template, tokenize=False))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses the conversation: {error}") from None


def _parts(content: str) -> list[dict[str, str]]:
    texts = [text for text in re.split(f"({IMAGE})", content) if text] or [""]
    return [{"type": "image"} if text == IMAGE else {"type": "text", "text": text} for text in texts]


@cache
def _undated(template: str) -> str:
    """Some templates write today's date. A run's tokens must not depend on the day on which it resumes."""
    return re.sub(r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(date(2025, 1, 1).strftime(call[2])), template)
