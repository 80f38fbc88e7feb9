"""Evaluates a held-out split: the task's metrics, perplexity at other lengths, and generated replies."""

from collections.abc import Callable
from typing import Literal

from kubetune_api.errors import InputError
from kubetune_api.records import EvaluationRecord
from kubetune_trainer.data.encoding.packing import recut
from kubetune_trainer.data.rows import Rows
from kubetune_trainer.data.sampling.splits import Splits
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.training.generated import GeneratedEvaluation
from kubetune_trainer.training.trainer import Trainer

SplitName = Literal["validation", "test"]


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

    def _in_blocks_of(self, length: int, split: str) -> Rows:
        if length > self._longest_input:
            raise InputError(f"evaluation.lengths: this model has positions for only {self._longest_input} tokens")
        if not (blocks := recut(self.rows[split], length)):
            tokens = self.rows[split].lengths.sum()
            raise InputError(f"evaluation.lengths: the {split} split has {tokens:,} tokens, too few for {length:,}")
        return blocks
