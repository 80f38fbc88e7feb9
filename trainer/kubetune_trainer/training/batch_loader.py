"""Loads the global batch of each step, from the token cache or from a stream."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

from kubetune_api.spec.training import TrainingSpec
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.encoding.instructions import deserialize_example
from kubetune_trainer.data.rows import Row, Rows
from kubetune_trainer.data.sampling.steps import StepPlan
from kubetune_trainer.data.sampling.stream import Stream, StreamPosition
from kubetune_trainer.runtime.world import World
from kubetune_trainer.training.batch_codec import BATCH

_POSITION = "stream.json"


class BatchLoader(Protocol):
    total: int
    per_epoch: int
    description: str

    def rows(self, step: int) -> Rows:
        """Return a step's global batch. Every rank calls it, for each step in order."""

    def put_back(self) -> None:
        """Forget the last batch, whose step was abandoned, so that a checkpoint may be saved. The run then stops."""

    def iter_all_batches(self, every_step: bool = False) -> Iterator[Rows]:
        """Yield batches from step 1 on, to the last or until they have covered every row that the run will train on."""

    def check(self) -> None:
        """Raise for any bad row that can be found before training."""

    def files(self) -> dict[str, bytes]: ...

    def load(self, folder: Path) -> None: ...


def batch_loader(
    train: Rows | Stream, encoder: Encoder, training: TrainingSpec, shuffle: bool, world: World, least_steps: int = 0
) -> BatchLoader:
    if isinstance(train, Stream):
        return _StreamingLoader(train, training, world)
    return _IndexedLoader(train, encoder, StepPlan(len(train), training, shuffle, least_steps))


class _IndexedLoader:
    """Computes a step's rows from its number, so it has no state to save."""

    def __init__(self, rows: Rows, encoder: Encoder, plan: StepPlan) -> None:
        self._rows, self._encoder, self._plan = rows, encoder, plan
        self.total, self.per_epoch = self._plan.total, self._plan.per_epoch
        self.description = f"{len(rows):,} rows in {self.total:,} steps"

    def rows(self, step: int) -> Rows:
        indices = self._plan.indices(step)
        if not self._encoder.instructions.vary:
            return self._rows.select(indices)
        epoch = (step - 1) // self.per_epoch
        return Rows.of([instructed(self._rows, index, epoch, self._encoder) for index in indices.tolist()])

    def iter_all_batches(self, every_step: bool = False) -> Iterator[Rows]:
        last = self.total if every_step or self._encoder.instructions.vary else min(self.total, self.per_epoch)
        return map(self.rows, range(1, last + 1))

    def put_back(self) -> None:
        pass

    def check(self) -> None:
        pass

    def files(self) -> dict[str, bytes]:
        return {}

    def load(self, folder: Path) -> None:
        pass


def instructed(rows: Rows, index: int, epoch: int, encoder: Encoder) -> Row:
    """Return a training row, encoded again with the instruction that it draws in this epoch, if those vary."""
    row, instructions = rows.read(index), encoder.instructions
    if not row.untokenised:
        return row
    return encoder.encode([instructions.applied(deserialize_example(row), instructions.drawn(epoch, index))])[0] or row


class _StreamingLoader:
    """Reads the stream on rank 0, and broadcasts each global batch."""

    def __init__(self, stream: Stream, training: TrainingSpec, world: World) -> None:
        assert training.max_steps
        self.total = self.per_epoch = training.max_steps
        self.description = f"Streamed rows in {self.total:,} steps"
        self._stream, self._world, self._size = stream, world, training.batch_size
        self._before_batch = self._position = stream.start
        self._go_to(stream.start)

    def rows(self, step: int) -> Rows:
        self._before_batch = self._position
        return Rows.of(self._world.broadcast_from_rank0(self._take, BATCH))

    def put_back(self) -> None:
        self._position = self._before_batch

    def iter_all_batches(self, every_step: bool = False) -> Iterator[Rows]:
        rows = (row for row, _ in self._stream.shuffled(self._stream.start))
        for _ in range(self.total):
            yield Rows.of(self._world.broadcast_from_rank0(lambda: list(islice(rows, self._size)), BATCH))

    def check(self) -> None:
        """Check the start of each source, and fill the first shuffle buffer."""
        self._world.on_rank0(self._stream.check)
        self._world.on_rank0(lambda: self._ahead.extend(islice(self._rows, 1)))

    def files(self) -> dict[str, bytes]:
        return {_POSITION: self._position.to_json().encode()}

    def load(self, folder: Path) -> None:
        self._go_to(StreamPosition.model_validate_json((folder / _POSITION).read_bytes()))

    def _go_to(self, position: StreamPosition) -> None:
        self._position, self._rows = position, self._stream.shuffled(position)
        self._ahead: list[tuple[Row, StreamPosition]] = []

    def _take(self) -> list[Row]:
        taken, self._ahead = [*self._ahead, *islice(self._rows, self._size - len(self._ahead))], []
        self._position = taken[-1][1]
        return [row for row, _ in taken]
