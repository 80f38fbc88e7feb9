"""The arithmetic of a step and of an evaluation."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from kubetune_api.errors import DivergedError
from kubetune_api.records import EvaluationRecord, StepRecord
from kubetune_api.spec.training import TrainingSpec
from kubetune_trainer.adapters import Adapter
from kubetune_trainer.data.batching import micro_batches, share
from kubetune_trainer.data.rows import Row, Rows
from kubetune_trainer.model.decoder import Decoder
from kubetune_trainer.optimizer import Optimizer
from kubetune_trainer.parallel.ddp import DataParallel
from kubetune_trainer.parallel.world import World
from kubetune_trainer.seeding import derive_seed
from kubetune_trainer.tasks import Objective


@dataclass(frozen=True)
class Learner:
    training: TrainingSpec
    world: World
    decoder: Decoder
    adapter: Adapter
    objective: Objective
    strategy: DataParallel
    optimizer: Optimizer
    micro_batch_tokens: int

    def take_step(self, step: int, rows: Rows) -> StepRecord:
        """One update from `rows`, which are those of all processes together."""
        start = time.perf_counter()
        self.decoder.set_training(True)
        self.strategy.begin()
        weight = self.objective.weight(rows)
        for batch in self._my_micro_batches(rows, step):
            self.strategy.backward(self.objective.loss(self.decoder, batch) / weight)
        if self.world.is_leader and (penalty := self.adapter.penalty()) is not None:
            self.strategy.backward(penalty.requires_grad_())  # A constant, if model.freeze has made it one.
        loss, norm = self.strategy.finish(self.training.max_grad_norm)
        _require_finite(step, {"loss": loss, "gradient norm": norm})
        rate = self.optimizer.update(step)
        self.adapter.after_update(step)
        return StepRecord(
            step=step,
            loss=loss,
            learning_rate=rate,
            grad_norm=norm,
            tokens=int(rows.lengths.sum()),
            supervised_tokens=int(rows.supervised.sum()),
            seconds=time.perf_counter() - start,
        )

    @torch.no_grad()
    def evaluate(self, step: int, rows: Rows, should_stop: Callable[[], bool]) -> EvaluationRecord | None:
        """The loss over every row, once each. It gives up, within a step's worth of rows, when told to stop."""
        self.decoder.set_training(False)
        total = torch.zeros(1, dtype=torch.float64, device=self.world.device)
        size = max(self.training.batch_size, self.world.size)
        for start in range(0, len(rows), size):
            if should_stop():
                return None
            for batch in self._my_micro_batches(rows.select(np.arange(start, min(start + size, len(rows)))), step):
                total += self.objective.loss(self.decoder, batch)
        loss = self.world.sum_(total).item() / self.objective.weight(rows)
        _require_finite(step, {"validation loss": loss})
        return EvaluationRecord(
            step=step,
            split="validation",
            loss=loss,
            perplexity=math.exp(min(loss, 700)),  # the most that a float holds
            rows=len(rows),
            supervised_tokens=int(rows.supervised.sum()),
        )

    def _my_micro_batches(self, rows: Rows, step: int) -> Iterator[list[Row]]:
        lengths = rows.lengths.tolist()
        mine = share(lengths, self.world.rank, self.world.size)
        decoder = self.decoder
        for batch in micro_batches(mine, lengths, self.micro_batch_tokens, decoder.padded, decoder.longest_shared):
            yield [rows.read(index, derive_seed(self.training.seed, "dropout", step, index)) for index in batch]


def _require_finite(step: int, figures: dict[str, float]) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            raise DivergedError(f"training diverged at step {step}: the {name} is {value}. Lower training.learningRate")
