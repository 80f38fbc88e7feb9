"""The step loop. A fresh run and a resumed one take the same path through it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from kubetune_api.records import Saved
from kubetune_api.spec import Spec
from kubetune_trainer.data.splits import Splits
from kubetune_trainer.data.steps import StepPlan
from kubetune_trainer.learner import Learner
from kubetune_trainer.parallel.world import World
from kubetune_trainer.relora import Foundation
from kubetune_trainer.storage.seal import visible
from kubetune_trainer.storage.state import State
from kubetune_trainer.storage.store import Store
from kubetune_trainer.telemetry.events import Checkpointed, Event, Merged, Started
from kubetune_trainer.telemetry.monitor import Monitor


@dataclass(frozen=True)
class Loop:
    spec: Spec
    world: World
    splits: Splits
    plan: StepPlan
    learner: Learner
    state: State
    store: Store
    foundation: Foundation
    monitor: Monitor

    def run(self, step: int, signalled: Callable[[], bool]) -> bool:
        """Train from `step` to the last, or until any process is signalled. Returns whether the run is complete."""
        self._restore(step)
        saved_step, saved_at = step, time.monotonic()
        while True:
            self._evaluate_if_due(step, should_stop=lambda: self.world.any(signalled())[0])

            every, minutes = self.spec.checkpoint.every, self.spec.checkpoint.every_minutes
            stopping, overdue = self.world.any(signalled(), time.monotonic() - saved_at >= 60 * minutes)
            last = step == self.plan.total
            if step > saved_step and (stopping or last or overdue or (every and step % every == 0)):
                self._save(step)
                saved_step, saved_at = step, time.monotonic()
            if stopping or last:
                return not stopping

            step += 1
            self._announce(self.learner.take_step(step, self.splits.train.select(self.plan.rows(step))))
            if self.foundation.merge_is_due(step, self.plan.total):
                self._announce(Merged(self.foundation.merge(step, self.state.adapter, self.state.optimizer)))

    def _restore(self, step: int) -> None:
        if step:
            self.state.load(visible(self.store.directory.checkpoint(step)))
        checkpoint = self._checkpoint(step) if step else None
        self._announce(Started(checkpoint, self.foundation.saved, self.state.adapter.merges))

    def _evaluate_if_due(self, step: int, should_stop: Callable[[], bool]) -> None:
        """An evaluation that a stop cuts short is not in the checkpoint, and so is done after the resume."""
        settings, rows = self.spec.evaluation, self.splits.validation
        period = settings.every or self.plan.per_epoch
        due = (step % period == 0 or step == self.plan.total) if step else settings.before_training
        if not rows or not due or self.state.history.evaluated:
            return
        if record := self.learner.evaluate(step, rows, should_stop):
            self._announce(record)

    def _save(self, step: int) -> None:
        start = time.monotonic()
        size = self.world.from_leader(
            lambda: self.store.save_checkpoint(step, self.foundation.snapshot, self.state.save)
        )
        self._announce(Checkpointed(self._checkpoint(step), time.monotonic() - start, size))

    def _checkpoint(self, step: int) -> Saved:
        return Saved(step=step, path=str(self.store.directory.checkpoint(step)))

    def _announce(self, event: Event) -> None:
        self.monitor.announce(event, self.state.history)
