"""`kubetune preview`: shows rows as the model will see them. No weight is loaded."""

import json
from collections.abc import Iterator
from itertools import groupby, islice, zip_longest
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from kubetune_api.manifest import Manifest
from kubetune_api.spec.data import SPLITS
from kubetune_api.text import printable
from kubetune_trainer.data.formats.columns import DESIRABLE, UNDESIRABLE
from kubetune_trainer.data.rows import FORGET, IGNORE_INDEX, RETAIN, Row, Rows
from kubetune_trainer.data.sampling.steps import StepPlan
from kubetune_trainer.data.sampling.stream import Stream
from kubetune_trainer.tasks import TASKS
from kubetune_trainer.training.batch_loader import instructed
from kubetune_trainer.training.preparation import read_job


class Preview:
    def __init__(self, manifest: Manifest) -> None:
        self._spec, self._task = manifest.spec, TASKS[manifest.spec.task]
        base, self._encoder, self._splits = read_job(manifest)
        if isinstance(self._splits.train, Stream):
            self._splits.train.check()
        self._labels = None
        if self._task.count_labels and not self._spec.data.streaming:
            self._labels = self._task.count_labels(manifest, base.inputs, self._encoder, self._splits)

    def json_lines(self, limit: int | None) -> Iterator[str]:
        """Yield a JSON line for each sequence. A pair has its rejected side's sequences beside the chosen side's."""
        for number, row in enumerate(self._rows(limit)):
            for chosen, rejected in zip_longest(row.sequences, row.rejected.sequences if row.rejected else ()):
                extras: dict[str, object] = {
                    "rejected": rejected and _tokens(rejected),
                    "images": len((chosen or rejected).images) or None,
                    "label": row.group if self._task.classifies else None,
                    "forget": {FORGET: True, RETAIN: False}.get(self._kind(row)),
                    "desirable": {DESIRABLE: True, UNDESIRABLE: False}.get(self._kind(row)),
                }
                known = {name: value for name, value in extras.items() if value is not None}
                yield json.dumps({"row": number} | _tokens(chosen) | known)

    def show(self, limit: int) -> None:
        console, base = Console(soft_wrap=True, highlight=False, markup=False, emoji=False), self._encoder.preprocessor
        classifies = self._task.classifies
        if not classifies:
            console.print(f"Template: {base.template.name}. Trained tokens stand between ⟦ and ⟧.")
        for number, row in enumerate(self._rows(limit), 1):
            target = [f"label {row.group!r}"] if classifies else [f"{row.supervised} trained", self._kind(row)]
            facts = [f"{row.length} tokens", *target]
            console.print(f"\nRow {number}: {', '.join(filter(None, facts))}", style="bold")
            for side in row.sides:
                if side is row.rejected:
                    console.print("Rejected:", style="bold")
                for at, sequence in enumerate(side.sequences, 1):
                    if side.earlier:
                        console.print(f"Sequence {at} of {len(side.sequences)}:", style="bold")
                    console.print(_marked(sequence, base.tokenizer))
        console.print()
        for split in SPLITS:
            if isinstance(rows := getattr(self._splits, split), Rows):
                console.print(_statistics(split, rows))
        if self._labels:
            counts = self._labels.values()
            console.print(f"labels: {len(counts):,}, with {min(counts):,} to {max(counts):,} training rows each")
        if isinstance(self._splits.train, Rows):
            plan = StepPlan(
                len(self._splits.train), self._spec.training, self._spec.data.shuffle, self._spec.least_steps
            )
            console.print(f"steps: {plan.total:,} in all, {plan.per_epoch:,} to an epoch")

    def _kind(self, row: Row) -> str:
        """Return a row's group, unless that is a class. An unlearning row that names none is to be forgotten."""
        return "" if self._task.classifies else row.group or FORGET * self._task.forgets

    def _rows(self, limit: int | None) -> Iterator[Row]:
        if isinstance(train := self._splits.train, Stream):
            yield from islice(train.in_order(), limit)
            train.log_counts()
        else:
            yield from (instructed(train, index, 0, self._encoder) for index in range(len(train))[:limit])


def _tokens(row: Row | None) -> dict[str, Any]:
    return {"input_ids": row.input_ids.tolist() if row else [], "labels": row.labels.tolist() if row else []}


def _marked(row: Row, tokenizer: Any) -> Text:
    text = Text()
    for trained, tokens in groupby(zip(row.input_ids, row.labels, strict=True), lambda pair: pair[1] != IGNORE_INDEX):
        words = printable(tokenizer.decode([token for token, _ in tokens]))
        text.append(f"⟦{words}⟧" if trained else words, style="green" if trained else "dim")
    return text


def _statistics(name: str, rows: Rows) -> str:
    tokens, trained = int(rows.lengths.sum()), int(rows.supervised.sum())
    share = f", {trained:,} trained ({trained / tokens:.0%})" if trained else ""
    return (
        f"{name}: {len(rows):,} rows, {tokens:,} tokens{share}; "
        f"row length: least {rows.lengths.min()}, median {np.median(rows.lengths):.0f}, most {rows.lengths.max()}"
    )
