"""Kahneman-Tversky optimisation: learning from single replies, each labelled as desirable or not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.examples import Example
from kubetune_trainer.data.formats.columns import DESIRABLE, find_judged
from kubetune_trainer.data.formats.conversation import Conversation
from kubetune_trainer.data.rows import IGNORE_INDEX, Row, Rows
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.tasks.likelihood import log_probabilities
from kubetune_trainer.tasks.objective import Floats, Objective, Policy, TrainBatch
from kubetune_trainer.tasks.reference import Reference
from kubetune_trainer.tasks.task import Task


class LastTurnEncoder(Encoder):
    """A label judges what follows the user's last message. Earlier replies are a part of the prompt."""

    def encode(self, examples: Sequence[Example]) -> list[Row | None]:
        return super().encode([replace(each, contents=list(map(_last_turn, each.contents))) for each in examples])


def _last_turn(conversation: Any) -> Conversation:
    assert isinstance(conversation, Conversation)
    messages = conversation.messages
    asked = max((at for at in range(conversation.replies[-1]) if messages[at]["role"] == "user"), default=0)
    return replace(conversation, messages=[message | {"weight": 0} for message in messages[:asked]] + messages[asked:])


@dataclass(frozen=True)
class _Mismatched:
    """Each row's prompt with the reply of the row before it. The first has the last one's."""

    rows: Rows
    max_length: int

    def __getitem__(self, position: int) -> Row:
        own, other = self.rows.read(position), self.rows.read(position - 1)
        input_ids = np.concatenate([own.input_ids[: own.prompt_length], other.input_ids[other.prompt_length :]])
        labels = np.concatenate([np.full(own.prompt_length, IGNORE_INDEX), other.labels[other.prompt_length :]])
        return Row(input_ids[: self.max_length], labels[: self.max_length], images=own.images)


class UnpairedLoss(Objective[DecoderRunner]):
    """A reply's gain in log-probability counts from a baseline: the mean gain of replies to the wrong prompts."""

    reference: Reference[DecoderRunner]
    has_dropout = False  # It would add noise to a small difference from the reference.

    def __init__(self, base: ModelSource) -> None:
        super().__init__(base)
        self._max_length = base.max_length
        self.reference = Reference(log_probabilities, further_rows=self._mismatched)

    def batch(self, policy: Policy, step: int, rows: Rows) -> TrainBatch:
        return self.held_out_batch(policy, rows)

    def held_out_batch(self, policy: Policy, rows: Rows) -> TrainBatch:
        """Estimate the baseline over all the rows, before any is trained. It goes beside each row's weight."""
        gains = policy.measure(lambda runner, own: self._gains(runner, own)[:, None], self._mismatched(rows), 1)
        baseline = max(gains.mean(), 0.0)
        return TrainBatch(rows, np.column_stack([self.weights(rows), np.full(len(rows), baseline)]), {"kl": baseline})

    def weights(self, rows: Rows) -> Floats:
        training = self.training
        return np.where(rows.groups == DESIRABLE, training.desirable_weight, training.undesirable_weight) / len(rows)

    def loss(self, runner: DecoderRunner, rows: Sequence[Row], weights: Tensor) -> tuple[Tensor, Tensor]:
        """A row's score is how far its reward lies on the right side of the baseline."""
        signs = runner.tensor(np.array([1 if row.group == DESIRABLE else -1 for row in rows]))
        scores = signs * self.beta * (self._gains(runner, rows) - weights[:, 1])
        return torch.sigmoid(-scores) @ weights[:, 0], scores

    def step_metrics(self, rows: Rows, scores: Floats) -> dict[str, Any]:
        """The margin is the desirable rows' mean reward less the others', where there are both kinds."""
        kinds = [scores[rows.groups == DESIRABLE], scores[rows.groups != DESIRABLE]]
        margin = {"reward_margin": sum(kind.mean() for kind in kinds)} if all(map(len, kinds)) else {}
        return margin | {"reward_accuracy": (scores > 0).mean()}

    def _gains(self, runner: DecoderRunner, rows: Sequence[Row]) -> Tensor:
        return log_probabilities(runner, rows) - self.reference.of(rows, runner.device)

    def _mismatched(self, rows: Rows) -> Rows:
        storage, positions = _Mismatched(rows, self._max_length), np.arange(len(rows))
        counts = np.array([(row.length, row.supervised) for row in map(storage.__getitem__, range(len(rows)))])
        return Rows(storage, positions, counts[:, 0], counts[:, 1], rows.groups)


TASK = Task(find_columns=find_judged, objective=UnpairedLoss, encoder_class=LastTurnEncoder)
