"""The part of an evaluation that generates: samples, and the scorers' figures."""

from dataclasses import replace
from typing import Any

import numpy as np

from kubetune_api.errors import InputError
from kubetune_api.records import Sample
from kubetune_trainer.data.formats.columns import UNDESIRABLE
from kubetune_trainer.data.rows import IGNORE_INDEX, Integers, Row, Rows
from kubetune_trainer.model.generation.decoding import Decoding, reply_limit
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.scoring.replies import ReplyReader
from kubetune_trainer.scoring.scorers import Scorers, scorers_by_field
from kubetune_trainer.tasks.objective import Policy

_DOCUMENT_PROMPT_TOKENS = 32
_WORST_ROWS = 5


class GeneratedEvaluation:
    """Generates greedily for the first rows of one split."""

    def __init__(self, base: ModelSource, rows: Rows) -> None:
        """Check that the rows can be scored. This needs no weights."""
        self._spec, self._tokenizer, settings = base.manifest.spec, base.tokenizer, base.manifest.spec.evaluation
        reader = ReplyReader(base.tokenizer, base.template)
        self._scorers = Scorers(base.manifest, scorers_by_field(self._spec), reader)
        rows = rows.select(np.flatnonzero(rows.groups != UNDESIRABLE))  # Their replies are not the expected ones.
        self._scored = min(len(rows), settings.metric_rows) if self._scorers.names else 0
        self._rows = [rows.read(index) for index in range(min(len(rows), max(self._scored, settings.samples)))]
        for row in self._rows[: self._scored]:
            if not row.prompt_length:
                raise InputError(f"{row.origin.where}: evaluation.metrics needs a prompt, and this row has none")
        self._scorers.check(row.origin for row in self._rows[: self._scored])
        self._decoding = Decoding(reply_limit(self._spec, self._rows[: self._scored]), reader.stop_ids)

    def run(self, policy: Policy) -> dict[str, Any]:
        """Return the fields of the evaluation's record."""
        replies = policy.sample(list(map(_prompt_of, self._rows)), self._decoding)
        shown = zip(self._rows[: self._spec.evaluation.samples], replies, strict=False)
        fields: dict[str, Any] = {"samples": [self._sample(row, reply) for row, reply in shown] or None}
        return fields | self._figures(policy, replies[: self._scored]) if self._scored else fields

    def _figures(self, policy: Policy, replies: list[Integers]) -> dict[str, Any]:
        scorers, rows = self._scorers, self._rows[: self._scored]
        scores = scorers.score_all(rows, replies, policy.world, policy.stop_if_signalled)
        weights = [reward.weight for reward in self._spec.rewards] or [1] * len(scorers.names)
        totals = scores[:, : len(weights)] @ weights
        worst = np.argsort(totals, kind="stable")[:_WORST_ROWS].tolist()
        return {
            "metrics": scorers.means(scores),
            "completion_tokens": float(np.mean(list(map(len, replies)))),
            "truncated_ratio": float(np.mean(list(map(scorers.reader.is_cut, replies)))),
            "worst": [scorers.sample(rows[at], replies[at], scores[at]) for at in worst],
        } | ({"reward": float(totals.mean())} if self._spec.rewards else {})

    def _sample(self, row: Row, reply: Integers) -> Sample:
        prompt, most = _prompt_of(row).input_ids, None if row.prompt_length else self._decoding.max_new_tokens
        labels = row.labels[len(prompt) :]
        prompt_text, generated, expected = (
            self._tokenizer.decode(ids.tolist(), skip_special_tokens=True)
            for ids in (prompt, reply, labels[labels != IGNORE_INDEX][:most])
        )
        return Sample(
            prompt=prompt_text, generated=generated, expected=expected if len(labels) else row.origin.expected or ""
        )


def _prompt_of(row: Row) -> Row:
    """Return a row's prompt, or a document's first tokens."""
    length = row.prompt_length or min(_DOCUMENT_PROMPT_TOKENS, len(row.labels) // 2)
    return replace(row, prompt_length=length).prompt
