"""Tokenises the prompts of rows, for the model to continue."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kubetune_api.errors import InputError
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.encoding.origins import with_origin
from kubetune_trainer.data.examples import Content, Example, Tokens
from kubetune_trainer.data.formats.cells import with_location
from kubetune_trainer.data.formats.conversation import Conversation
from kubetune_trainer.data.images import Image
from kubetune_trainer.data.rows import IGNORE_INDEX, Row

_ANY_REPLY = {"role": "assistant", "content": "text"}


class PromptEncoder(Encoder):
    """A row is its prompt alone, as serving writes it, and supervises nothing. One that is too long is never cut.

    A reply at the end of a conversation is only the expected one, in the row's origin. A document is a prompt as a
    whole.
    """

    keeps_origins = True
    needs_replies = False

    @property
    def empty_dataset_advice(self) -> str:
        return f"no row has a prompt of fewer than {self.max_length} tokens. Raise data.maxLength"

    def describe_losses(self, read: int, cut: int, dropped: int) -> str:
        limit = f"data.maxLength ({self.max_length} tokens)"
        return f"of {read} rows, {dropped} were dropped with a prompt that leaves no room in {limit}"

    def encode(self, examples: Sequence[Example]) -> list[Row | None]:
        rows: list[Row | None] = []
        for example in examples:
            with with_location(example.where):
                rows.append(self._prompt(example, example.contents[0]) if example.contents else None)
        return rows

    def _prompt(self, example: Example, content: Content) -> Row | None:
        images: tuple[Image, ...] = ()
        at = None
        if isinstance(content, Conversation):
            at = len(content.messages) - (content.messages[-1]["role"] == "assistant")
            (tokens,) = self._turns(_asking(content, at), example.images)
            ids, images = tokens.ids[: max(tokens.prompts, default=0)], tokens.images
        elif isinstance(content, str):
            ids = self._with_leading_ids(self._ids_of(content))
        else:
            content = content if isinstance(content, Tokens) else self._tokens_of(content)
            ids = content.input_ids[: content.prompt_length or None]
        if not ids or (isinstance(content, str) and not content.strip()):
            raise InputError("the prompt is empty")
        if len(ids) >= self.max_length:
            return None
        row = Row(self.checked(ids), np.full(len(ids), IGNORE_INDEX), 0, len(ids), example.group, images)
        return with_origin(row, example, content, at, self.preprocessor)


def _asking(conversation: Conversation, at: int) -> Conversation:
    """Return the messages before `at` as history, and a reply that any template takes.

    Its calls stay, since a template that writes no tools is given none where each is called.
    """
    history = [m | {"weight": 0} if m["role"] == "assistant" else m for m in conversation.messages[:at]]
    calls = [{"content": "", "tool_calls": m["tool_calls"]} for m in conversation.messages[at:] if "tool_calls" in m]
    return replace(conversation, messages=[*history, _ANY_REPLY | calls[0] if calls else _ANY_REPLY])
