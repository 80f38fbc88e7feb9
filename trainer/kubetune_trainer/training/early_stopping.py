"""Decides when to evaluate, which checkpoint is the best, and when to stop early.

It has no state in a checkpoint: a resume replays the logged evaluations under the settings that now apply.
"""

import math

from kubetune_api.records import EvaluationRecord
from kubetune_api.spec.running import EarlyStopping


class EarlyStopper:
    def __init__(self, settings: EarlyStopping | None, eval_every: int, total_steps: int) -> None:
        """With no `settings` it never stops a run."""
        self._settings, self._eval_every, self._total_steps = settings, eval_every, total_steps
        self._compared_steps: set[int] = set()
        self._least_cost, self._evaluations_waited = math.inf, 0
        self._unscored_step: int | None = None
        self.kept_step: int | None = None
        """The best step so far, whose checkpoint is kept even if early stopping has been turned off since."""

    @property
    def best_step(self) -> int | None:
        return self.kept_step if self._settings else None

    @property
    def should_stop(self) -> bool:
        return self._settings is not None and self._evaluations_waited >= self._settings.patience

    def evaluation_is_due(self, step: int) -> bool:
        return (step % self._eval_every == 0 or step >= self._total_steps) and not self.should_stop

    def update(self, record: EvaluationRecord) -> EvaluationRecord:
        """Count an evaluation, and return its record with `best` set. The untrained model is no candidate."""
        metric = self._settings.metric if self._settings else "loss"
        is_candidate = record.step and self.evaluation_is_due(record.step)
        if (value := record.metric_values.get(metric)) is None:  # It is from before the metric was asked for.
            self._unscored_step = self._unscored_step or (record.step if is_candidate else None)
            return record
        cost = value if metric == "loss" else -value
        if self._settings:
            record = record.model_copy(update={"best": cost < self._least_cost if is_candidate else None})
        if record.best is not None:
            self._compared_steps.add(record.step)
            has_improved = cost < self._least_cost - (self._settings.threshold if self._settings else 0)
            self._evaluations_waited = 0 if has_improved else self._evaluations_waited + 1
        if record.best:
            self._least_cost, self.kept_step = cost, record.step
        return record

    def missed_evaluation(self, step: int) -> int | None:
        """Return the first step before `step` that these settings would have evaluated, and that the run did not."""
        if not self._settings:
            return None
        due = range(self._eval_every, max(self._compared_steps) if self.should_stop else step, self._eval_every)
        return next((earlier for earlier in due if earlier not in self._compared_steps), self._unscored_step)
