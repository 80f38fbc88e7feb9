"""Tokenised rows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kubetune_trainer.data.images import Image

UNTRAINED = -100
FORGET, RETAIN = "forget", "retain"

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Row:
    input_ids: Integers
    labels: Integers
    """The token to predict at each position that is trained, else `UNTRAINED`."""
    seed: int = 0
    """The seed of this row's dropout."""
    prompt_length: int = 0
    """The tokens before the last reply that the length limit leaves, if it has one."""
    group: str = ""
    """Its class, or `FORGET` or `RETAIN`."""
    images: tuple[Image, ...] = ()
    rejected: "Row | None" = None
    cut: bool = False
    """Whether it was longer than the limit."""
    untokenised: str = ""
    """Kept where the row draws another instruction in each epoch."""

    @property
    def sides(self) -> list["Row"]:
        """The sequences that the model runs on."""
        return [self, self.rejected] if self.rejected else [self]

    @property
    def length(self) -> int:
        return sum(len(side.input_ids) for side in self.sides)

    @property
    def supervised(self) -> int:
        return sum(int(np.count_nonzero(side.labels != UNTRAINED)) for side in self.sides)

    @cached_property
    def key(self) -> int:
        """A hash of this side's content."""
        content = [self.input_ids.tobytes(), self.labels.tobytes(), *(image.digest.encode() for image in self.images)]
        return int.from_bytes(hashlib.blake2b(b"".join(content), digest_size=8).digest(), signed=True)


class Stock(Protocol):
    def __getitem__(self, position: int, /) -> Row: ...


@dataclass(frozen=True)
class Rows:
    """A selection from rows that may be on disk. Only its counts are in memory: planning a step needs no more."""

    stock: Stock
    positions: Integers
    lengths: Integers
    supervised: Integers
    groups: NDArray[np.object_]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Rows":
        lengths, supervised = np.array([(row.length, row.supervised) for row in rows]).T
        return cls(rows, np.arange(len(rows)), lengths, supervised, np.array([row.group for row in rows], dtype=object))

    def __len__(self) -> int:
        return len(self.positions)

    def select(self, indices: Integers) -> "Rows":
        columns = (self.positions, self.lengths, self.supervised, self.groups)
        return Rows(self.stock, *(column[indices] for column in columns))  # type: ignore[arg-type]

    def read(self, index: int, seed: int = 0) -> Row:
        return replace(self.stock[int(self.positions[index])], seed=seed)
