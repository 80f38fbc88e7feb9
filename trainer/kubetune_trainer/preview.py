"""Rows as the model will see them. No weight is loaded."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from kubetune_api.manifest import Manifest
from kubetune_trainer import inputs
from kubetune_trainer.data.rows import UNTRAINED, Row, Rows
from kubetune_trainer.data.splits import load_splits
from kubetune_trainer.data.steps import StepPlan
from kubetune_trainer.model.base import Base
from kubetune_trainer.tasks import TASKS

# A row must not be able to steer the terminal.
_VISIBLE_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


class Preview:
    def __init__(self, manifest: Manifest) -> None:
        self._spec = spec = manifest.spec
        pinned = inputs.pin(manifest)
        self._base = Base(manifest, pinned)
        self._splits = load_splits(manifest, pinned, TASKS[spec.task].encoder(spec, self._base))

    def json_lines(self, limit: int | None) -> Iterator[str]:
        for row in self._rows(limit):
            yield json.dumps({"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()})

    def show(self, limit: int) -> None:
        console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        console.print(f"Template: {self._base.template.name}. Trained tokens stand between ⟦ and ⟧.")
        for number, row in enumerate(self._rows(limit), 1):
            trained = np.count_nonzero(row.labels != UNTRAINED)
            console.print(f"\nRow {number}: {len(row.input_ids)} tokens, {trained} trained", style="bold")
            console.print(_marked(row, self._base.tokenizer))
        console.print("\n" + _statistics("train", self._splits.train))
        if self._splits.validation:
            console.print(_statistics("validation", self._splits.validation))
        plan = StepPlan(len(self._splits.train), self._spec.training, self._spec.data.shuffle)
        console.print(f"steps: {plan.total:,} in all, {plan.per_epoch:,} to an epoch")

    def _rows(self, limit: int | None) -> Iterator[Row]:
        return map(self._splits.train.read, range(len(self._splits.train))[:limit])


def _marked(row: Row, tokenizer: Any) -> Text:
    text = Text()
    for trained, tokens in groupby(zip(row.input_ids, row.labels, strict=True), lambda pair: pair[1] != UNTRAINED):
        words = tokenizer.decode([token for token, _ in tokens]).translate(_VISIBLE_CONTROLS)
        text.append(f"⟦{words}⟧" if trained else words, style="green" if trained else "dim")
    return text


def _statistics(name: str, rows: Rows) -> str:
    tokens, trained = int(rows.lengths.sum()), int(rows.supervised.sum())
    return (
        f"{name}: {len(rows):,} rows, {tokens:,} tokens, {trained:,} trained ({trained / tokens:.0%}); "
        f"row length: least {rows.lengths.min()}, median {np.median(rows.lengths):.0f}, most {rows.lengths.max()}"
    )
