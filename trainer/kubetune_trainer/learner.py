"""The arithmetic of a step and of an evaluation."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kubetune_api.errors import DivergedError
from kubetune_api.records import EvaluationRecord, StepRecord
from kubetune_api.spec.training import TrainingSpec
from kubetune_trainer.adapters import Adapter
from kubetune_trainer.data.rows import Row, Rows
from kubetune_trainer.dealer import Dealer
from kubetune_trainer.model.decoder import Decoder
from kubetune_trainer.model.network import Network
from kubetune_trainer.optimizer import Optimizer
from kubetune_trainer.parallel.ddp import DataParallel
from kubetune_trainer.parallel.world import World
from kubetune_trainer.tasks.likelihood import log_probabilities
from kubetune_trainer.tasks.objective import Objective


@dataclass(frozen=True)
class Learner:
    training: TrainingSpec
    world: World
    network: Network
    adapter: Adapter
    objective: Objective[Any]
    strategy: DataParallel
    optimizer: Optimizer
    dealer: Dealer

    def take_step(self, step: int, rows: Rows) -> StepRecord:
        """One update from `rows`, which are those of all processes together."""
        start = time.perf_counter()
        self.network.set_training(self.objective.reference is None)
        weights = torch.from_numpy(self.objective.weights(rows)).to(self.world.device)

        def learn_from(batch: Sequence[Row], indices: list[int]) -> Tensor:
            loss, scores = self.objective.loss(self.network, batch, weights[indices])
            self.strategy.backward(loss)
            return scores[:, None]

        scores = self.dealer.deal(rows, step, learn_from, begin=self.strategy.begin)[:, 0]
        if self.world.is_leader and (penalty := self.adapter.penalty()) is not None:
            self.strategy.backward(penalty)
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
            **self.objective.figures(rows, scores),
            seconds=time.perf_counter() - start,
        )

    @torch.no_grad()
    def evaluate(self, step: int, rows: Rows, should_stop: Callable[[], bool]) -> EvaluationRecord | None:
        """The loss over every row, once each. It gives up, within a step's worth of rows, when told to stop."""
        self.network.set_training(False)
        weights = torch.from_numpy(self.objective.weights(rows)).to(self.world.device)
        results = np.empty((len(rows), 2))
        for part in self.parts_of(rows):
            if should_stop():
                return None

            def measure(batch: Sequence[Row], indices: list[int], weights: Tensor = weights[part]) -> Tensor:
                loss, scores = self.objective.loss(self.network, batch, weights[indices])
                return torch.stack([(loss / len(batch)).expand(len(batch)), scores.double()], dim=1)

            results[part] = self.dealer.deal(rows.select(part), step, measure, width=2)
        loss = float(results[:, 0].sum())
        _require_finite(step, {"evaluation loss": loss})
        return EvaluationRecord(
            step=step,
            split="validation",
            loss=loss,
            rows=len(rows),
            supervised_tokens=int(rows.supervised.sum()),
            **self.objective.report(rows, results[:, 1], loss),
        )

    def parts_of(self, rows: Rows) -> list[Any]:
        """The indices of a split, a step's worth at a time."""
        size = max(self.training.batch_size, self.world.size)
        return np.split(np.arange(len(rows)), range(size, len(rows), size))

    def prepare(self, batches: Iterable[Rows]) -> Iterator[None]:
        """Before the first step: take the objective's reference, if it has one. It pauses after each piece of work."""
        if (reference := self.objective.reference) is None:
            return
        decoder = self.network
        assert isinstance(decoder, Decoder)
        decoder.set_training(False)

        @torch.no_grad()
        def measure(batch: Sequence[Row], _: list[int]) -> Tensor:
            return log_probabilities(decoder, [side for row in batch for side in row.sides]).view(len(batch), -1)

        for rows in batches:
            if new := [row for row in map(rows.read, range(len(rows))) if reference.lacks(row)]:
                values = self.dealer.deal(Rows.of(new), 0, measure, width=len(new[0].sides))
                for row, own in zip(new, values.tolist(), strict=True):
                    reference.note(row, own)
                yield


def _require_finite(step: int, figures: dict[str, float]) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            raise DivergedError(f"training diverged at step {step}: the {name} is {value}. Lower training.learningRate")
