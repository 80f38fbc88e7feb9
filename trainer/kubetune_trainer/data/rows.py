"""Tokenised rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import datasets
import numpy as np
from numpy.typing import NDArray

UNTRAINED = -100

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Row:
    input_ids: Integers
    labels: Integers
    """A token's own id where it is trained, else `UNTRAINED`."""
    seed: int = 0
    """The seed of this row's dropout."""


@dataclass(frozen=True)
class Rows:
    """A selection from a table on disk. Only its counts are in memory: they are all that planning a step needs."""

    table: datasets.Dataset
    positions: Integers
    lengths: Integers
    supervised: Integers

    @classmethod
    def of(cls, tables: Sequence[datasets.Dataset]) -> "Rows":
        table = datasets.concatenate_datasets(list(tables))
        lengths, supervised = (table.data[name].to_numpy().astype(np.int64) for name in ("length", "supervised"))
        return cls(table.with_format("numpy"), np.arange(len(table)), lengths, supervised)

    def __len__(self) -> int:
        return len(self.positions)

    def select(self, indices: Integers) -> "Rows":
        return Rows(self.table, self.positions[indices], self.lengths[indices], self.supervised[indices])

    def read(self, index: int, seed: int = 0) -> Row:
        stored = self.table[int(self.positions[index])]
        return Row(stored["input_ids"].astype(np.int64), stored["labels"].astype(np.int64), seed)
