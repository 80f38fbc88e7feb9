"""Turns the replies of a conversation into sequences of tokens, as few as keep each reply after its own prompt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kubetune_api.errors import InputError
from kubetune_trainer.data.encoding.incremental import Encoding, IncrementalTokenizer, Spans
from kubetune_trainer.data.images import Image
from kubetune_trainer.data.templates.base import Turn

_SEPARATE = ("\n", "\x00", "0")
"""Texts of which one, at least, merges with nothing that a reply starts with."""


@dataclass(frozen=True)
class Tokenised:
    ids: list[int]
    trained: NDArray[np.bool_]
    """The tokens of the replies."""
    prompts: dict[int, int]
    """For each reply, by the number of tokens before it, its place among the messages."""
    is_image: NDArray[np.bool_]
    images: tuple[Image, ...] = ()


class TurnTokenizer:
    def __init__(self, tokenizer: Any, first_ids: list[int]) -> None:
        self._tokenizer, self._first_ids = IncrementalTokenizer(tokenizer), first_ids
        letter = tokenizer.encode("a", add_special_tokens=False)
        adds_space = tokenizer.decode(letter + letter) != "aa"
        self._stand_ins = _SEPARATE if adds_space else ("",)

    def tokenise(self, turn: Turn, image_spans: Spans, images: tuple[Image, ...]) -> Tokenised:
        """Tokenise a turn.

        The prompt keeps the ids that it has in generation, even if the reply would merge with it.
        """
        _, prompt, offsets = head = self._tokenizer.encode(turn.prompt)
        following = self._after(head, turn)
        for stand_in in self._stand_ins:
            following = following or self._after(self._tokenizer.encode(stand_in), turn)
        if not following:
            raise InputError(f"message {turn.at + 1} cannot be tokenised apart from its prompt")
        rest, reply_length = following
        first = [] if (prompt + rest)[: len(self._first_ids)] == self._first_ids else self._first_ids
        ids, start = first + prompt + rest, len(first) + len(prompt)
        trained, is_image = np.zeros((2, len(ids)), bool)
        trained[start : start + reply_length] = True
        for begin, end in image_spans:
            is_image[len(first) : start] |= [left < end and right > begin for left, right in offsets]
        return Tokenised(ids, trained, {start: turn.at} if prompt else {}, is_image, images)

    def _after(self, head: Encoding, turn: Turn) -> tuple[list[int], int] | None:
        """Return the ids that follow `head`, and how many are the reply's.

        Returns None if the reply changes the head's.
        """
        whole, start = self._tokenizer.encode(head.text + turn.reply + turn.after), len(head.ids)
        if whole.ids[:start] != head.ids:
            return None
        end = len(head.text) + len(turn.reply)
        return whole.ids[start:], sum(left < end for left, _ in whole.offsets[start:])


def merged(turns: Iterable[Tokenised]) -> Iterator[Tokenised]:
    """Joins each turn to the one before, unless the template has since written that one otherwise."""
    held = None
    for turn in turns:
        if held and turn.ids[: len(held.ids)] == held.ids:
            turn.trained[: len(held.ids)] |= held.trained
            turn = replace(turn, prompts=held.prompts | turn.prompts)
        elif held:
            yield held
        held = turn
    if held:
        yield held
