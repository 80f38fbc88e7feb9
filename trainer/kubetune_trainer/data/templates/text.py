"""Templates for models with no chat format: each prompt between two fixed texts, then its reply and end-of-sequence."""

import json
from typing import Any

from kubetune_api.errors import InputError
from kubetune_trainer.data.conversation import Conversation
from kubetune_trainer.data.templates.base import Piece

_JINJA = """\
{{- FIRST -}}
{%- for message in messages -%}
  {%- if message.role == 'assistant' -%}
    {{- message.content + eos_token -}}
  {%- else -%}
    {{- (BEFORE if loop.first or loop.previtem.role == 'assistant' else '\\n\\n') + message.content -}}
    {{- AFTER if loop.last or loop.nextitem.role == 'assistant' else '' -}}
  {%- endif -%}
{%- endfor -%}
"""


def leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text."""
    framed: list[int] = tokenizer.encode("a")
    return framed[: framed.index(tokenizer.encode("a", add_special_tokens=False)[0])]


class PlainTemplate:
    name = "plain"
    before = ""
    details_heading = "\n\n"
    after = ""

    def __init__(self, tokenizer: Any) -> None:
        self.stop_token: str = tokenizer.eos_token
        letter = tokenizer.encode("a", add_special_tokens=False)
        self.first_ids = leading_ids(tokenizer)
        # Tokenised alone, a prompt has the ids that it will have in generation. But a tokenizer that puts a space
        # before every text would then add one to the reply.
        self._joins_cleanly = tokenizer.decode(letter + letter) == "aa"
        self.jinja = _JINJA
        for slot, text in {
            "FIRST": tokenizer.decode(self.first_ids),
            "BEFORE": self.before,
            "AFTER": self.after,
        }.items():
            self.jinja = self.jinja.replace(slot, json.dumps(text, ensure_ascii=False))

    def lay_out(self, conversation: Conversation) -> list[Piece]:
        if conversation.tools or any(message.get("tool_calls") for message in conversation.messages):
            raise InputError(f"tools need data.template: chat; the {self.name} template has no place for them")
        pieces, waiting, replies = [], [], conversation.replies
        for at, message in enumerate(conversation.messages):
            if message["role"] != "assistant":
                waiting.append(message["content"])
                continue
            if waiting:
                pieces.append(Piece(self.before + "\n\n".join(waiting) + self.after))
                waiting = []
            reply = message["content"].removesuffix(self.stop_token) + self.stop_token
            pieces.append(Piece(reply, [(0, len(reply))] if at in replies else []))
        return pieces if self._joins_cleanly else [_joined(pieces)]


class AlpacaTemplate(PlainTemplate):
    name = "alpaca"
    before = "Complete the task below.\n\n## Task\n"
    details_heading = "\n\n## Details\n"
    after = "\n\n## Answer\n"


def _joined(pieces: list[Piece]) -> Piece:
    text, spans = "", []
    for piece in pieces:
        spans += [(len(text) + start, len(text) + end) for start, end in piece.spans]
        text += piece.text
    return Piece(text, spans)
