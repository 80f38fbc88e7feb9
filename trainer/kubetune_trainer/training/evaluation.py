"""Evaluates a held-out split: the task's metrics, perplexity at other lengths, and generated replies."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic.alias_generators import to_snake

from kubetune_api.errors import InputError
from kubetune_api.records import EvaluationRecord
from kubetune_trainer.data.encoding.packing import recut
from kubetune_trainer.data.rows import Rows
from kubetune_trainer.data.sampling.splits import Splits
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.tasks import TASKS
from kubetune_trainer.training.generated import GeneratedEvaluation
from kubetune_trainer.training.trainer import Trainer

SplitName = Literal["validation", "test"]

_NEED_A_KIND = ("rewardMargin", "forgetLoss", "retainLoss")


class Evaluator:
    def __init__(self, base: ModelSource, splits: Splits) -> None:
        """Check the settings. This needs no weights, so that one which cannot work is refused before they load."""
        self._spec, self._longest_input, settings = (
            base.manifest.spec,
            base.longest_input,
            base.manifest.spec.evaluation,
        )
        self.before_training = settings.before_training
        self.rows = {
            split: rows for split, rows in {"validation": splits.validation, "test": splits.test}.items() if rows
        }
        self._recut = {
            split: {length: self._in_blocks_of(length, split) for length in settings.lengths} for split in self.rows
        }
        self._require_both_kinds(base)
        generates = settings.samples or self._spec.scorers
        self._generated = {split: GeneratedEvaluation(base, rows) for split, rows in self.rows.items() if generates}

    def run(self, trainer: Trainer, step: int, split: SplitName, should_stop: Callable[[], bool]) -> EvaluationRecord:
        """Evaluate one split. Raises `StoppedError` if `should_stop` cuts it short."""
        rows = self.rows[split]
        fields = self._generated[split].run(trainer.policy(should_stop)) if self._generated else {}
        if "reward" in fields:  # Prompts alone have no loss of their own.
            scored = min(len(rows), self._spec.evaluation.metric_rows)
            return EvaluationRecord(
                step=step, split=split, loss=0 - fields["reward"], rows=scored, supervised_tokens=0, **fields
            )
        record = trainer.evaluate(step, rows, should_stop)
        by_length = {
            str(length): trainer.evaluate(step, blocks, should_stop).perplexity
            for length, blocks in self._recut[split].items()
        }
        return record.model_copy(update=fields | {"split": split, "perplexity_by_length": by_length or None})

    def _require_both_kinds(self, base: ModelSource) -> None:
        """Refuse to follow or require a figure that needs a kind of row which its split lacks."""
        settings, judged = self._spec.evaluation, "test" if "test" in self.rows else "validation"
        wanted = {f"require[{at}]": (each.metric, judged) for at, each in enumerate(settings.require)}
        if settings.early_stopping:
            wanted["earlyStopping"] = settings.early_stopping.metric, "validation"
        for field, (metric, split) in wanted.items():
            if metric in _NEED_A_KIND and (rows := self.rows.get(split)):
                given = TASKS[self._spec.task].objective(base).step_metrics(rows, np.zeros(len(rows)))
                if to_snake(metric) not in given:
                    raise InputError(
                        f"evaluation.{field}.metric: the {split} split has one kind of row, so no {metric}"
                    )

    def _in_blocks_of(self, length: int, split: str) -> Rows:
        if length > self._longest_input:
            raise InputError(f"evaluation.lengths: this model has positions for only {self._longest_input} tokens")
        if not (blocks := recut(self.rows[split], length)):
            tokens = self.rows[split].lengths.sum()
            raise InputError(f"evaluation.lengths: the {split} split has {tokens:,} tokens, too few for {length:,}")
        return blocks
