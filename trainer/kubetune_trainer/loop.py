"""The training loop. A fresh run and a resumed one take the same path through it."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from kubetune_api.errors import KubetuneError
from kubetune_api.records import EvaluationRecord, Saved, StepRecord
from kubetune_api.spec.running import CheckpointSpec
from kubetune_trainer.model.generation.sampler import StoppedError
from kubetune_trainer.runtime.world import World
from kubetune_trainer.storage.metadata import snapshot_step_of, wait_until_visible
from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.storage.sharded_state import WEIGHTS, ShardedStateDict
from kubetune_trainer.telemetry.events import Event, Merged, Started, StoppedEarly
from kubetune_trainer.telemetry.monitor import Monitor
from kubetune_trainer.training.batch_loader import BatchLoader
from kubetune_trainer.training.checkpointer import AsyncCheckpointer
from kubetune_trainer.training.evaluation import Evaluator, SplitName
from kubetune_trainer.training.relora import BaseWeights
from kubetune_trainer.training.state import TrainState
from kubetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TrainLoop:
    world: World
    loader: BatchLoader
    trainer: Trainer
    evaluator: Evaluator
    scorers: dict[str, str]
    """The digest of each scorer that the evaluator uses, by name."""
    state: TrainState
    base_weights: BaseWeights
    directory: RunDirectory
    checkpointer: AsyncCheckpointer
    checkpoint_spec: CheckpointSpec
    monitor: Monitor
    _signalled: Callable[[], bool] = field(init=False)
    _unsaved: bool = False
    _saved_at: float = 0

    def run(self, checkpoint: int | None, signalled: Callable[[], bool]) -> int | None:
        """Train from a checkpoint, or from the start. Returns the step to export, or None if a signal stopped it.

        `signalled` says whether this process has been told to stop.
        """
        self._signalled = signalled
        try:
            return self._train(self._restore(checkpoint))
        except StoppedError:
            return None
        except KubetuneError:
            with suppress(Exception):  # The checkpoint that is being written is from before the error.
                self._finish_saving(wait=True)
            raise

    def _train(self, step: int) -> int:
        self._prepare_reference(step)
        if step == 0 and self.base_weights.is_continued:
            self._finish_saving(wait=True)
            self.base_weights.load_origin(self.trainer.strategy)
        self._evaluate_and_save(step)
        while not self._is_last(step):
            step += 1
            self._take_step(step)
            if self.base_weights.merge_is_due(step, self.loader.total):
                self._finish_saving(wait=True)  # Or the merge could prune the snapshot that this checkpoint needs.
                self._emit(Merged(self.base_weights.merge(step, self.trainer.strategy)))
            self._evaluate_and_save(step)
        self._finish_saving(wait=True)
        return self._test(self.state.early_stopper.best_step or step)

    def _take_step(self, step: int) -> None:
        try:
            self._record(self.trainer.train_step(step, self.loader.rows(step), self._should_stop))
        except StoppedError:
            self.loader.put_back()
            self._save_if_due(step - 1)
            raise
        self._unsaved = True

    def _is_last(self, step: int) -> bool:
        return step >= self.loader.total or self.state.early_stopper.should_stop

    def _restore(self, checkpoint: int | None) -> int:
        step, saved = checkpoint or 0, None
        if checkpoint is not None:
            self.state.load(wait_until_visible(self.directory.checkpoint(step)))
            saved = Saved(step=step, path=str(self.directory.checkpoint(step)))
        merges = self.trainer.strategy.adapter.merges
        self._emit(Started(saved, self.base_weights.saved, merges, has_steps_left=not self._is_last(step)))
        self._saved_at = time.monotonic()
        return step

    def _prepare_reference(self, step: int) -> None:
        """Compute the reference log-probabilities, if the objective has any. That can take hours, so step 0 is saved.

        A resume computes them again only where this release tokenises a row otherwise than the checkpoint's did.
        """
        reference = self.trainer.objective.reference
        if step == 0:
            if reference and self.base_weights.is_continued:  # It stays the model that the first run began with.
                self.base_weights.rewind(self.trainer.strategy)
            for _ in self._compute_reference():
                self._unsaved = True
                self._save_if_due(0)
        elif reference and reference.is_outdated:
            log.info("This run began under another release. Taking the reference for any row whose tokens have changed")
            self.base_weights.rewind(self.trainer.strategy)
            if any(self._should_stop() for _ in self._compute_reference()):
                raise StoppedError
            self._load_weights(step)

    def _compute_reference(self) -> Iterator[None]:
        reference = self.trainer.objective.reference
        steps = self.loader.iter_all_batches(every_step=bool(reference and reference.further_rows))
        return self.trainer.precompute_reference(chain(steps, self.evaluator.rows.values()))

    def _evaluate_and_save(self, step: int) -> None:
        """Evaluate and checkpoint, each if it is due. An evaluation that a signal cuts short is done on the resume."""
        stopper, every = self.state.early_stopper, self.checkpoint_spec.every
        is_due = stopper.evaluation_is_due(step) if step else self.evaluator.before_training
        if is_due and "validation" in self.evaluator.rows and not self.state.history.evaluated:
            with suppress(StoppedError):
                self._record(stopper.update(self._evaluate(step, "validation")))
            if stopper.should_stop:
                self._emit(StoppedEarly(step))
        self._save_if_due(step, self._is_last(step) or stopper.best_step == step or bool(every and step % every == 0))

    def _save_if_due(self, step: int, is_due: bool = False) -> None:
        """Start a checkpoint if it is due by the step, the clock or a signal. After a signal, wait for it and stop."""
        is_late = time.monotonic() - self._saved_at >= 60 * self.checkpoint_spec.every_minutes
        is_stopping, is_late = self.world.any(self._signalled(), is_late)
        if self._unsaved and (is_due or is_stopping or is_late):
            self._finish_saving(wait=True)
            self.checkpointer.start(self.state, self.base_weights.snapshot)
            self._unsaved, self._saved_at = False, time.monotonic()
        self._finish_saving(wait=is_stopping)
        if is_stopping:
            raise StoppedError

    def _finish_saving(self, wait: bool) -> None:
        if saved := self.checkpointer.finished(wait):
            self._emit(saved)

    def _test(self, step: int) -> int:
        """Evaluate the model of `step` on the test split, and again on validation if the scorers have changed since.

        No checkpoint holds the results; a resume redoes them.
        """
        is_earlier = step != self.state.history.step
        if is_earlier:
            log.info("The best evaluation was that of step %d, so that is the model", step)
        due: dict[SplitName, bool] = {
            "validation": self.state.history.scorers.get(step, self.scorers) != self.scorers,
            "test": "test" in self.evaluator.rows,
        }
        if is_earlier and any(due.values()):
            self._load_weights(step)
        for split in (split for split in due if due[split]):
            self._record(self._evaluate(step, split))
        return step

    def _evaluate(self, step: int, split: SplitName) -> EvaluationRecord:
        record = self.evaluator.run(self.trainer, step, split, self._should_stop)
        return record.model_copy(update={"scorers": self.scorers or None})

    def _load_weights(self, step: int) -> None:
        folder = wait_until_visible(self.directory.checkpoint(step))
        self.base_weights.move_to(snapshot_step_of(self.directory, step), self.trainer.strategy)
        self.trainer.strategy.load_state_dict(ShardedStateDict.read(folder, WEIGHTS))

    def _should_stop(self) -> bool:
        return self.world.any(self._signalled())[0]

    def _record(self, record: StepRecord | EvaluationRecord) -> None:
        self.state.history.add(record)
        self._emit(record)

    def _emit(self, event: Event) -> None:
        self.monitor.emit(event, self.state.history, self.state.early_stopper.best_step)
