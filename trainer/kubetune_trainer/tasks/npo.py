"""Unlearning by negative preference optimisation: gradient ascent with a bounded term for the forget rows."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

from kubetune_trainer.data.formats.columns import find_forgettable
from kubetune_trainer.data.rows import RETAIN, Row
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.tasks.ga import GradientAscent
from kubetune_trainer.tasks.likelihood import log_probabilities
from kubetune_trainer.tasks.reference import Reference
from kubetune_trainer.tasks.task import Task


class NegativePreference(GradientAscent):
    """The forget term is DPO's with no chosen side. It has a floor, and fades once a row is forgotten."""

    reference: Reference[DecoderRunner]
    has_dropout = False  # It would add noise to a small difference from the reference.

    def __init__(self, base: ModelSource) -> None:
        super().__init__(base)
        self.reference = Reference(log_probabilities, lambda row: row.group != RETAIN)

    def _forget_units(self, tokens: Any) -> int:
        return len(tokens)

    def _forget_terms(self, rows: Sequence[Row], likelihoods: Tensor) -> Tensor:
        gains = likelihoods - self.reference.of(rows, likelihoods.device)
        return -2 / self.beta * logsigmoid(-self.beta * gains)


TASK = Task(find_columns=find_forgettable, objective=NegativePreference, forgets=True)
