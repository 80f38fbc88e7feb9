"""Supervised fine-tuning: the mean cross-entropy of the replies' tokens."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from kubetune_api.errors import InputError
from kubetune_api.spec import Spec
from kubetune_api.spec.data import Columns
from kubetune_trainer.data.conversation import to_conversation
from kubetune_trainer.data.files import Located
from kubetune_trainer.data.rows import UNTRAINED, Row, Rows
from kubetune_trainer.data.templates.base import Piece
from kubetune_trainer.model.base import Base
from kubetune_trainer.model.decoder import Decoder


class ConversationEncoder:
    def __init__(self, spec: Spec, base: Base) -> None:
        self._base, self._template = base, base.template
        self._train_on_prompt = spec.data.train_on_prompt
        self.max_length = base.max_length
        self.identity: list[object] = [
            *("sft", base.tokenizer_fingerprint, base.vocabulary_size, self._template.name, self._template.jinja),
            *(self._train_on_prompt, self.max_length),
        ]

    def encode(self, rows: Sequence[Located], columns: Columns) -> list[Row]:
        layouts = [self._lay_out(where, row, columns) for where, row in rows]
        texts = [piece.text for pieces in layouts for piece in pieces]
        tokens = self._base.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        results = iter(zip(tokens["input_ids"], tokens["offset_mapping"], strict=True))
        encoded = []
        for (where, _), pieces in zip(rows, layouts, strict=True):
            ids: list[int] = []
            trained: list[bool] = []
            for piece, (piece_ids, offsets) in zip(pieces, results, strict=False):
                ids += piece_ids
                trained += [any(left < end and right > start for start, end in piece.spans) for left, right in offsets]
            encoded.append(self._row(where, ids, trained))
        return encoded

    def _lay_out(self, where: str, row: object, columns: Columns) -> list[Piece]:
        try:
            return self._template.lay_out(to_conversation(row, columns, self._template.details_heading))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _row(self, where: str, ids: list[int], trained: list[bool]) -> Row:
        first = self._template.first_ids
        if ids[: len(first)] != first:
            ids, trained = first + ids, [False] * len(first) + trained
        if max(ids) >= self._base.vocabulary_size:
            token = self._base.tokenizer.convert_ids_to_tokens(max(ids))
            raise InputError(f"{where}: the model has no embedding for the token {token!r}. Check model.tokenizer")
        input_ids = np.array(ids)
        labels = np.where(self._train_on_prompt or trained, input_ids, UNTRAINED)
        labels[0] = UNTRAINED  # nothing predicts a row's first token
        return Row(input_ids, labels)


class NextTokenLoss:
    def __init__(self, spec: Spec) -> None:
        self._label_smoothing = spec.training.label_smoothing

    def weight(self, rows: Rows) -> float:
        return float(rows.supervised.sum())

    def loss(self, decoder: Decoder, rows: Sequence[Row]) -> Tensor:
        targets = np.concatenate([np.append(row.labels[1:], UNTRAINED) for row in rows])
        supervised = np.flatnonzero(targets != UNTRAINED)
        hidden = decoder.hidden_states(rows)[decoder.tensor(supervised)]
        smoothing = self._label_smoothing if decoder.model.training else 0.0
        return decoder.head.cross_entropy(hidden, decoder.tensor(targets[supervised]), smoothing)
