"""Turns examples into tokens, and says which of them are trained."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

import numpy as np

from kubetune_api.errors import InputError
from kubetune_trainer.data.columns import Finder
from kubetune_trainer.data.conversation import Conversation
from kubetune_trainer.data.examples import Content, Example, Reader, Tokens, blaming
from kubetune_trainer.data.instructions import Instructions
from kubetune_trainer.data.rows import UNTRAINED, Integers, Row
from kubetune_trainer.data.templates.base import Piece
from kubetune_trainer.data.templates.text import leading_ids
from kubetune_trainer.liveness import beat
from kubetune_trainer.model.base import Base

T = TypeVar("T")

_BATCH_ROWS, _BATCH_BYTES = 256, 2**18


class Encoder:
    """For a model that writes text. Of a conversation the replies are trained; of a document, everything."""

    joins_rows: ClassVar[bool] = False
    """Whether the rows are then joined, and cut into blocks."""

    def __init__(self, base: Base, find: Finder) -> None:
        self.base, self.max_length = base, base.max_length
        data, template = base.manifest.spec.data, base.template
        self.reader = Reader(find, template.details_heading, base.vision is not None, base.could_take_images)
        self.instructions = Instructions(base, template.details_heading)
        self._before_documents = leading_ids(base.tokenizer)
        self.trains_prompts = data.train_on_prompt
        self.identity: list[object] = [
            *(type(self).__name__, find.__name__, base.tokenizer_fingerprint, base.vocabulary_size, self.max_length),
            *(template.name, template.jinja, self.trains_prompts, self.instructions.pool, base.could_take_images),
            base.vision and base.vision.fingerprint,
        ]
        """Everything but the rows that decides the tokens. It is the cache's key."""

    @property
    def why_nothing_is_left(self) -> str:
        return f"no row has anything to train in its first {self.max_length} tokens. Raise data.maxLength"

    def encode_all(self, examples: Iterable[tuple[T, Example]]) -> Iterator[tuple[T, Row | None]]:
        """A batch at a time. Whatever comes with an example comes back with its row."""
        for batch in _batches(examples):
            beat()
            yield from zip((tag for tag, _ in batch), self.encode([example for _, example in batch]), strict=True)

    def encode(self, examples: Sequence[Example]) -> list[Row | None]:
        """None where the length limit leaves nothing to learn from."""
        layouts = []
        for example in examples:
            with blaming(example.where):
                layouts.append([self._lay_out(content, example) for content in example.contents])
        texts = [piece.text for sides in layouts for pieces in sides for piece in pieces]
        tokenizer = self.base.tokenizer
        tokens = texts and tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        results = zip(tokens["input_ids"], tokens["offset_mapping"], strict=True) if tokens else iter(())
        rows = []
        for example, sides in zip(examples, layouts, strict=True):
            with blaming(example.where):
                chosen, *others = (
                    self._given(content) if isinstance(content, Tokens) else self._sequence(content, pieces, results)
                    for content, pieces in zip(example.contents, sides, strict=True)
                )
            rows.append(_row(example, chosen, *others))
        return rows

    def _lay_out(self, content: Content, example: Example) -> list[Piece]:
        template, vision = self.base.template, self.base.vision
        if isinstance(content, str):
            text = content.removesuffix(end := self.base.tokenizer.eos_token) + end
            return [Piece(text, [(0, len(text))])] if content.strip() else []
        pieces = template.lay_out(content) if isinstance(content, Conversation) else []
        return vision.expanded(pieces, example.images) if vision else pieces

    def _sequence(
        self, content: Content, pieces: list[Piece], results: Iterator[tuple[list[int], list[tuple[int, int]]]]
    ) -> Row | None:
        if not pieces:
            return None
        ids: list[int] = []
        replies, images = [], []  # the positions of each one's tokens
        for piece, (piece_ids, offsets) in zip(pieces, results, strict=False):
            left, right = np.array(offsets).reshape(-1, 2).T
            replies += [len(ids) + np.flatnonzero((left < end) & (right > start)) for start, end in piece.spans]
            images += [len(ids) + np.flatnonzero((left < end) & (right > start)) for start, end in piece.images]
            ids += piece_ids
        trained = np.full(len(ids), self.trains_prompts)
        for positions, value in [(reply, True) for reply in replies] + [(image, False) for image in images]:
            trained[positions] = value
        first = self._before_documents if isinstance(content, str) else self.base.template.first_ids
        first = [] if ids[: len(first)] == first else first
        if images and len(first) + images[-1][-1] >= self.max_length:
            return None  # An image is never cut.
        input_ids = self.checked(first + ids)
        labels = np.where(np.append(np.full(len(first), self.trains_prompts), trained), input_ids, UNTRAINED)
        starts = [len(first) + int(reply[0]) for reply in replies if len(reply) and reply[0]]
        prompt_length = max((start for start in starts if start < self.max_length), default=0)
        return self.limited(Row(input_ids, labels, prompt_length=prompt_length))

    def _given(self, tokens: Tokens) -> Row | None:
        labels = self.checked(tokens.labels)
        input_ids, first_trained = self.checked(tokens.input_ids), np.flatnonzero(labels != UNTRAINED)[:1]
        return self.limited(
            Row(input_ids, input_ids if self.trains_prompts else labels, prompt_length=first_trained.sum())
        )

    def checked(self, ids: list[int]) -> Integers:
        if (largest := max(ids, default=0)) >= self.base.vocabulary_size:
            known = largest < len(self.base.tokenizer)
            token = self.base.tokenizer.convert_ids_to_tokens(largest) if known else largest
            raise InputError(f"the model has no embedding for the token {token!r}. Check model.tokenizer")
        return np.array(ids, dtype=np.int64)

    def limited(self, row: Row) -> Row | None:
        labels = np.append(UNTRAINED, row.labels[1 : self.max_length])  # Nothing predicts a row's first token.
        row = replace(row, input_ids=row.input_ids[: self.max_length], labels=labels, cut=len(labels) < row.length)
        return row if row.supervised else None


def _row(example: Example, chosen: Row | None, *rejected: Row | None) -> Row | None:
    sides = [replace(side, images=example.images) for side in (chosen, *rejected) if side]
    if len(sides) < len(example.contents):
        return None
    cut = any(side.cut for side in sides)
    return replace(sides[0], group=example.group, rejected=sides[1] if rejected else None, cut=cut)


def _batches(examples: Iterable[tuple[T, Example]]) -> Iterator[list[tuple[T, Example]]]:
    batch, size = [], 0
    for tagged in examples:
        batch.append(tagged)
        size += tagged[1].size
        if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
