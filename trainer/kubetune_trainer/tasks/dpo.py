"""Direct preference optimisation: the mean over pairs of -ln sigmoid(margin)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from kubetune_trainer.data.formats.columns import find_pair
from kubetune_trainer.data.rows import Row, Rows
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.tasks.likelihood import log_probabilities
from kubetune_trainer.tasks.objective import Floats, Objective
from kubetune_trainer.tasks.reference import Reference
from kubetune_trainer.tasks.task import Task


class PreferenceLoss(Objective[DecoderRunner]):
    reference: Reference[DecoderRunner]
    has_dropout = False  # It would add noise to a small difference from the reference.

    def __init__(self, base: ModelSource) -> None:
        super().__init__(base)
        self.reference = Reference(log_probabilities)

    def weights(self, rows: Rows) -> Floats:
        return np.full(len(rows), 1 / len(rows))

    def loss(self, runner: DecoderRunner, rows: Sequence[Row], weights: Tensor) -> tuple[Tensor, Tensor]:
        sides = [side for row in rows for side in row.sides]
        gains = log_probabilities(runner, sides) - self.reference.of(sides, runner.device)
        margins = self.beta * (gains[0::2] - gains[1::2])
        return -logsigmoid(margins) @ weights, margins

    def step_metrics(self, rows: Rows, scores: Floats) -> dict[str, Any]:
        return {"reward_margin": scores.mean(), "reward_accuracy": (scores > 0).mean()}


TASK = Task(find_columns=find_pair, objective=PreferenceLoss, sides=2)
