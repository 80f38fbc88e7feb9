"""Evaluates a held-out split: the task's metrics, perplexity at other lengths, and generated samples."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from kubetune_api.errors import InputError
from kubetune_api.records import EvaluationRecord, Sample
from kubetune_api.spec.running import EvaluationSpec
from kubetune_trainer.data.encoding.packing import recut
from kubetune_trainer.data.encoding.preprocessor import Preprocessor
from kubetune_trainer.data.rows import IGNORE_INDEX, Row, Rows
from kubetune_trainer.data.sampling.splits import Splits
from kubetune_trainer.data.templates.base import stop_ids
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.training.trainer import Trainer

SplitName = Literal["validation", "test"]

_DOCUMENT_PROMPT_TOKENS = 32


class Evaluator:
    def __init__(self, settings: EvaluationSpec, splits: Splits, base: Preprocessor, longest_input: float) -> None:
        """Check the settings. This needs no weights, so that one which cannot work is refused before they load."""
        self._settings, self._base, self._longest_input = settings, base, longest_input
        self.before_training = settings.before_training
        self.rows = {
            split: rows for split, rows in {"validation": splits.validation, "test": splits.test}.items() if rows
        }
        self._recut = {
            split: {length: self._in_blocks_of(length, split) for length in self._settings.lengths}
            for split in self.rows
        }

    def run(self, trainer: Trainer, step: int, split: SplitName, should_stop: Callable[[], bool]) -> EvaluationRecord:
        """Evaluate one split. Raises `StoppedError` if `should_stop` cuts it short."""
        rows = self.rows[split]
        record = trainer.evaluate(step, rows, should_stop)
        by_length = {
            str(length): trainer.evaluate(step, blocks, should_stop).perplexity
            for length, blocks in self._recut[split].items()
        }
        shown = [rows.read(index) for index in range(min(self._settings.samples, len(rows)))]
        samples = self._samples(trainer.policy(should_stop), shown) if shown else None
        return record.model_copy(update={"split": split, "perplexity_by_length": by_length or None, "samples": samples})

    def _in_blocks_of(self, length: int, split: str) -> Rows:
        if length > self._longest_input:
            raise InputError(f"evaluation.lengths: this model has positions for only {self._longest_input} tokens")
        if not (blocks := recut(self.rows[split], length)):
            tokens = self.rows[split].lengths.sum()
            raise InputError(f"evaluation.lengths: the {split} split has {tokens:,} tokens, too few for {length:,}")
        return blocks

    def _samples(self, policy: Any, rows: list[Row]) -> list[Sample]:
        tokenizer, most = self._base.tokenizer, self._settings.max_new_tokens or 64
        starts = [
            min(row.prompt_length or min(_DOCUMENT_PROMPT_TOKENS, len(row.labels) // 2), len(row.labels) - 1)
            for row in rows
        ]
        prompts = [replace(row, input_ids=row.input_ids[:start]) for row, start in zip(rows, starts, strict=True)]
        replies = policy.sample(prompts, Decoding(most, stop_ids(tokenizer, self._base.template)))
        samples = []
        for row, start, reply in zip(rows, starts, replies, strict=True):
            expected = row.labels[start:][row.labels[start:] != IGNORE_INDEX][: None if row.prompt_length else most]
            texts = (
                tokenizer.decode(list(ids), skip_special_tokens=True)
                for ids in (row.input_ids[:start], reply, expected)
            )
            samples.append(Sample(**dict(zip(("prompt", "generated", "expected"), texts, strict=True))))
        return samples
