"""Learning from pairs of a chosen and a rejected reply, with the loss of DPO, IPO, SimPO or ORPO."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from kubetune_trainer.data.formats.columns import find_pair
from kubetune_trainer.data.rows import Row, Rows
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.tasks.likelihood import log_probabilities, token_counts
from kubetune_trainer.tasks.objective import Floats, Objective
from kubetune_trainer.tasks.reference import Reference
from kubetune_trainer.tasks.task import Task

_NEARLY_CERTAIN = -1e-9  # A mean log-probability of 0 has infinite odds.


class PreferenceLoss(Objective[DecoderRunner]):
    has_dropout = False  # It would add noise to a small difference of two sums.

    def __init__(self, base: ModelSource) -> None:
        super().__init__(base)
        self._kind = self.training.preference_loss
        if self._kind in ("sigmoid", "ipo"):
            self.reference = Reference(log_probabilities)

    def weights(self, rows: Rows) -> Floats:
        """ORPO has a second column, for its mean over the tokens of all chosen replies."""
        if self._kind != "orpo":
            return np.full(len(rows), 1 / len(rows))
        chosen_tokens = sum(token_counts([rows.read(index)])[0] for index in range(len(rows)))
        return np.tile([1 / len(rows), 1 / chosen_tokens], (len(rows), 1))

    def loss(self, runner: DecoderRunner, rows: Sequence[Row], weights: Tensor) -> tuple[Tensor, Tensor]:
        """A row's score is its margin: the chosen reply's reward less the rejected one's."""
        sides = [side for row in rows for side in row.sides]
        sums = log_probabilities(runner, sides)
        if self.reference:
            sums = sums - self.reference.of(sides, runner.device)
        means = sums / runner.tensor(np.array(token_counts(sides)))
        margins = self.beta * _lead(sums if self.reference else means)
        match self._kind:
            case "sigmoid":
                return -logsigmoid(margins) @ weights, margins
            case "ipo":
                return (_lead(means) - 1 / (2 * self.beta)).square() @ weights, margins
            case "simpo":
                return -logsigmoid(margins - self.training.simpo_gamma) @ weights, margins
            case "orpo":
                log_odds = means - torch.log(-torch.expm1(means.clamp(max=_NEARLY_CERTAIN)))
                return -self.beta * logsigmoid(_lead(log_odds)) @ weights[:, 0] - sums[0::2] @ weights[:, 1], margins

    def step_metrics(self, rows: Rows, scores: Floats) -> dict[str, Any]:
        return {"reward_margin": scores.mean(), "reward_accuracy": (scores > 0).mean()}


def _lead(of_sides: Tensor) -> Tensor:
    """Subtract each rejected side's value from its chosen side's."""
    return of_sides[0::2] - of_sides[1::2]


TASK = Task(find_columns=find_pair, objective=PreferenceLoss, sides=2)
