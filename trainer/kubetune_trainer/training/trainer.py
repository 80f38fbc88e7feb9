"""The train step, and the forward-only passes of evaluation and of the reference model."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kubetune_api.errors import DivergedError
from kubetune_api.records import EvaluationRecord, StepRecord
from kubetune_trainer.adapters.cache import AdapterCache
from kubetune_trainer.data.rows import Integers, Row, Rows
from kubetune_trainer.model.forward.runner import ModelRunner
from kubetune_trainer.model.generation.sampler import Sampler
from kubetune_trainer.parallel.strategy import Strategy
from kubetune_trainer.runtime.world import World
from kubetune_trainer.tasks.objective import Objective
from kubetune_trainer.training.loss_scale import LossScale
from kubetune_trainer.training.micro_batches import DeviceMemoryError, MicroBatcher
from kubetune_trainer.training.policy import LivePolicy
from kubetune_trainer.training.schedule import Schedule

_BEFORE_ANY_UPDATE = "No weight has been updated yet: check the starting model's weights, or try model.dtype: float32"
_FLOAT16_OVERFLOW = (
    "This run computes in float16, which ends at 65,504, and the model's activations may have overflowed it. "
    "Set model.dtype to float32, or to bfloat16 on an Ampere GPU or later"
)
_NO_ROOM_FOR_STATE = (
    "the optimizer's state does not fit in the device's memory. Use runtime.strategy: fsdp on more devices, "
    "training.optimizer: adamw8bit, a smaller adapter or a larger device"
)


@dataclass(frozen=True)
class Trainer:
    batch_size: int
    world: World
    runner: ModelRunner
    objective: Objective[Any]
    strategy: Strategy
    schedule: Schedule
    adapter_cache: AdapterCache
    scale: LossScale
    batcher: MicroBatcher
    sampler: Sampler | None
    """A classifier has none."""

    def policy(self, should_stop: Callable[[], bool]) -> LivePolicy:
        parts = (self.runner, self.strategy, self.batcher, self.adapter_cache)
        return LivePolicy(self.world, *parts, self.sampler, should_stop)

    def train_step(self, step: int, rows: Rows, should_stop: Callable[[], bool]) -> StepRecord:
        """Take one optimizer step on the global batch `rows`, accumulating gradients over this rank's micro-batches.

        Each row's loss weight is fixed for the whole step, so any split into ranks and micro-batches gives the same
        gradient. The step starts again after a micro-batch's OOM or a float16 overflow, so no row is skipped.
        It raises `StoppedError` only before it has changed anything.
        """
        start, lr, strategy = time.perf_counter(), self.schedule.lr(step), self.strategy
        trained = self.objective.batch(self.policy(should_stop), step, rows)
        rows, weights = trained.rows, trained.weights
        groups = None if self.runner.routing.coefficient else trained.groups  # Every row has a balancing loss.
        self.runner.set_training(self.objective.has_dropout)

        while True:
            micro_batches = self.batcher.split(rows, groups)
            self._begin(len(micro_batches))
            scores = torch.zeros(len(rows), dtype=torch.float64, device=self.world.device)
            try:
                with self.adapter_cache.keeping():
                    for batch in micro_batches:
                        loaded = self.batcher.load(rows, weights, step, batch)
                        forward = partial(strategy.forward, self.objective.loss, self.runner, *loaded)
                        share = 0 if batch.is_padding else 1 / len(rows)
                        batch_loss, batch_scores = self.runner.routing.with_loss(forward, loaded[0], share)
                        strategy.backward(batch_loss, self.scale.value)
                        self.batcher.store(scores, batch, batch_scores)
            except torch.OutOfMemoryError:
                batch_loss = batch_scores = torch.empty(0)  # This frees the graph of a backward pass that failed.
                self.batcher.shrink(rows, batch)
                continue
            strategy.all_reduce_gradients()
            # The optimizer step's device sync covers this copy.
            scores = self.world.all_reduce_(scores).to("cpu", non_blocking=True)
            loss, grad_norm = strategy.optimizer_step(lr, self.scale.value)
            # The scale does not touch the forward pass, so a lower one cannot mend the loss.
            if math.isfinite(grad_norm) or not math.isfinite(loss) or not self.scale.back_off():
                break

        self._require_finite(step, {"loss": loss, "gradient norm": grad_norm})
        self.scale.update()
        strategy.adapter.after_update(step)
        figures = self.objective.step_metrics(rows, scores.numpy()) | trained.metrics
        if routing := self.runner.routing.metrics(self.world.all_reduce_):
            figures["metrics"] = figures.get("metrics", {}) | routing
        return StepRecord(
            step=step,
            loss=loss,
            learning_rate=lr,
            grad_norm=grad_norm,
            tokens=int(rows.lengths.sum()),
            supervised_tokens=int(rows.supervised.sum()),
            **figures,
            seconds=time.perf_counter() - start,
        )

    def _begin(self, micro_batches: int) -> None:
        """Zero the gradients, and add that of the adapter's penalty, which belongs to no row."""
        try:
            self.strategy.zero_grad(micro_batches)
            self.runner.routing.begin_step()
        except torch.OutOfMemoryError:
            raise DeviceMemoryError(_NO_ROOM_FOR_STATE) from None
        if self.world.is_rank0 and (penalty := self.strategy.adapter.penalty()) is not None:
            self.strategy.backward(penalty, self.scale.value)

    def overflows_on(self, rows: Rows) -> bool:
        """Return whether a forward pass on these rows gives anything that is not finite. All ranks call it together."""
        reference, weights = self.objective.reference, np.ones(len(rows))
        if not reference:
            trained = self.objective.batch(self.policy(lambda: False), 1, rows)
            rows, weights = trained.rows, trained.weights
        self.runner.set_training(False)

        def total(own_rows: Sequence[Row], own_weights: Tensor) -> Tensor:
            if reference:  # The loss would ask for values that it does not have yet.
                return self.strategy.forward(reference.measure, self.runner, own_rows).sum(1, keepdim=True)
            loss, _ = self.strategy.forward(self.objective.loss, self.runner, own_rows, own_weights)
            return loss.expand(len(own_rows), 1)

        return not self.batcher.map(total, rows, weights, 0, 1).isfinite().all()

    def evaluate(self, step: int, rows: Rows, should_stop: Callable[[], bool]) -> EvaluationRecord:
        """Compute the loss and the task's metrics over every row once, unless `StoppedError` is raised."""
        policy = self.policy(should_stop)
        held_out = self.objective.held_out_batch(policy, rows)
        rows, weights, results = held_out.rows, held_out.weights, np.empty((len(held_out.rows), 2))
        self.runner.set_training(False)

        def loss_and_score(own_rows: Sequence[Row], own_weights: Tensor) -> Tensor:
            loss, scores = self.strategy.forward(self.objective.loss, self.runner, own_rows, own_weights)
            return torch.stack([(loss / len(own_rows)).expand(len(own_rows)), scores.double()], dim=1)

        with self.adapter_cache.keeping():
            for part in self.eval_batches(rows):
                policy.stop_if_signalled()
                results[part] = self.batcher.map(loss_and_score, rows.select(part), weights[part], step, 2).cpu()
        loss = float(results[:, 0].sum())
        self._require_finite(step, {"evaluation loss": loss})
        return EvaluationRecord(
            step=step,
            split="validation",
            loss=loss,
            rows=len(rows),
            supervised_tokens=int(rows.supervised.sum()),
            **self.objective.eval_metrics(rows, results[:, 1], loss) | held_out.metrics,
        )

    def eval_batches(self, rows: Rows) -> list[Integers]:
        """Split the indices of a held-out split into global batches."""
        size = max(self.batch_size, self.world.size)
        return np.split(np.arange(len(rows)), range(size, len(rows), size))

    def precompute_reference(self, batches: Iterable[Rows]) -> Iterator[None]:
        """Compute the reference log-probabilities that steps or splits lack. Yields after each batch of them."""
        if (reference := self.objective.reference) is None:
            return
        self.runner.set_training(False)

        def log_probabilities(own_rows: Sequence[Row], _: Tensor) -> Tensor:
            return self.strategy.forward(reference.measure, self.runner, own_rows)

        needed = (rows for batch in batches for rows in reference.needed_for(batch))
        for rows in (whole.select(part) for whole in needed for part in self.eval_batches(whole)):
            if new := [row for row in map(rows.read, range(len(rows))) if reference.lacks(row)]:
                values = self.batcher.map(log_probabilities, Rows.of(new), np.ones(len(new)), 0, len(new[0].sides))
                for row, own in zip(new, values.tolist(), strict=True):
                    reference.note(row, own)
                yield

    def _require_finite(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                continue
            advice = "Lower training.learningRate" if step > 1 else _BEFORE_ANY_UPDATE
            if self.runner.dtype == torch.float16:
                advice = _FLOAT16_OVERFLOW + (", or lower training.learningRate" if step > 1 else "")
            raise DivergedError(f"training diverged at step {step}: the {name} is {value}. {advice}")
