"""Tokenised rows: one `Row` for each example, and `Rows` for a batch or a split."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kubetune_trainer.data.images import Image
from kubetune_trainer.runtime.seeding import derive_seed

TOKENS_VERSION = 4
"""Raise it whenever the same input would now give other tokens. The cache and a checkpoint's reference hold it."""

IGNORE_INDEX = -100
FORGET, RETAIN = "forget", "retain"

Integers = NDArray[np.int64]


class Origin(NamedTuple):
    """What a scorer needs of the example that a row was made from."""

    where: str
    """Such as `train.jsonl, line 3`."""
    row: dict[str, Any]
    """As it was read, or as data.transform returned it. A value that JSON lacks is text, but bytes are null."""
    prompt: str = ""
    """The user's last message before the reply, with its instruction and with no template."""
    expected: str | None = None
    """The whole text of the reply that follows the row's `prompt_length` tokens, if the row has one."""
    tool_calls: Sequence[dict[str, Any]] = ()
    """That reply's calls, each a `name` and its `arguments` as an object."""
    images: int = 0
    """How many of the row's images the prompt has."""

    def serialized(self) -> str:
        return json.dumps(self, default=lambda value: None if isinstance(value, bytes) else str(value))


@dataclass(frozen=True)
class Row:
    input_ids: Integers
    labels: Integers
    """The token at each position that is supervised, else `IGNORE_INDEX`. The loss shifts them by one."""
    seed: int = 0
    """The seed of this row's dropout."""
    prompt_length: int = 0
    """The tokens before the last reply that the length limit leaves, if it has one."""
    group: str = ""
    """Its class, or `FORGET` or `RETAIN`."""
    images: tuple[Image, ...] = ()
    earlier: tuple["Row", ...] = ()
    """The sequences of earlier replies, where the template writes those otherwise once they are history."""
    rejected: "Row | None" = None
    cut: bool = False
    """Whether it was longer than the limit."""
    untokenised: str = ""
    """The serialised example, kept if the row draws another instruction in each epoch."""
    serialized_origin: str = ""
    """Kept for held-out rows, and for training rows where the encoder `keeps_origins`. A block has none."""

    @property
    def origin(self) -> Origin:
        return Origin(*json.loads(self.serialized_origin))

    @property
    def prompt(self) -> "Row":
        """The row as far as its reply, which is what a server would be given. It needs an origin if it has images."""
        ids, images = self.input_ids[: self.prompt_length], self.images and self.images[: self.origin.images]
        own = (self.seed, self.prompt_length, self.group, images)
        return Row(ids, np.full_like(ids, IGNORE_INDEX), *own, serialized_origin=self.serialized_origin)

    @property
    def sides(self) -> list["Row"]:
        """The row, or the chosen and the rejected side of a pair."""
        return [self, self.rejected] if self.rejected else [self]

    @property
    def sequences(self) -> list["Row"]:
        """The sequences that the model runs on for this side, each with its own dropout seed."""
        return [*(replace(row, seed=derive_seed(self.seed, at)) for at, row in enumerate(self.earlier)), self]

    @property
    def length(self) -> int:
        return sum(len(sequence.input_ids) for sequence in sequences_of(self.sides))

    @property
    def supervised(self) -> int:
        return sum(int(np.count_nonzero(sequence.labels != IGNORE_INDEX)) for sequence in sequences_of(self.sides))

    @cached_property
    def key(self) -> int:
        """A hash of this side's content."""
        content = [self.input_ids.tobytes(), self.labels.tobytes(), *(image.digest.encode() for image in self.images)]
        content += [b"%d" % row.key for row in self.earlier if row.supervised]
        return int.from_bytes(hashlib.blake2b(b"".join(content), digest_size=8).digest(), signed=True)

    def padded_to(self, count: int) -> "Row":
        """Return the row with `count` sequences on each side. Those that are added supervise nothing."""
        filler = Row(self.input_ids[:1], np.array([IGNORE_INDEX]))
        earlier = (*self.earlier, *[filler] * (count - 1 - len(self.earlier)))
        return replace(self, earlier=earlier, rejected=self.rejected and self.rejected.padded_to(count))


def sequences_of(sides: Iterable[Row]) -> list[Row]:
    return [sequence for side in sides for sequence in side.sequences]


class RowStorage(Protocol):
    def __getitem__(self, position: int, /) -> Row: ...


@dataclass(frozen=True)
class Rows:
    """A lazy selection of rows, which may be on disk.

    Only their counts are in memory, which is enough to plan a step.
    """

    storage: RowStorage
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

    @cached_property
    def most_sequences(self) -> int:
        """The largest number of sequences on any side of any row. It reads every row."""
        return max(len(side.sequences) for index in range(len(self)) for side in self.read(index).sides)

    def select(self, indices: Integers) -> "Rows":
        columns = (self.positions, self.lengths, self.supervised, self.groups)
        return Rows(self.storage, *(column[indices] for column in columns))  # type: ignore[arg-type]

    def read(self, index: int, seed: int = 0) -> Row:
        return replace(self.storage[int(self.positions[index])], seed=seed)
