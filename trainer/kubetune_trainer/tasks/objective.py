"""The interface of a loss. It is a weighted sum over rows, so any split into ranks and micro-batches adds up to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kubetune_trainer.data.rows import Integers, Row, Rows
from kubetune_trainer.model.forward.frozen import FrozenModel
from kubetune_trainer.model.forward.runner import ModelRunner
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.runtime.world import World
from kubetune_trainer.tasks.reference import Reference

N = TypeVar("N", bound=ModelRunner)
Floats = NDArray[np.float64]


class Policy(Protocol):
    """The model as it stands before a step. All ranks make each call together, and all get the whole result."""

    @property
    def world(self) -> World: ...

    def sample(self, prompts: Sequence[Row], decoding: Decoding) -> list[Integers]:
        """Generate a reply to each prompt's `input_ids`, drawn from its `seed`."""

    def measure(self, function: Callable[[Any, Sequence[Row]], Tensor], rows: Rows, width: int) -> Floats:
        """Call `function(runner, micro_batch)` with no gradients and no dropout: [rows, width]."""

    def stop_if_signalled(self) -> None:
        """Abandon the step if any rank has been told to stop."""


@dataclass(frozen=True)
class TrainBatch:
    """What one step trains on."""

    rows: Rows
    weights: Floats
    """Each row's weight in the loss. It may have further columns, for whatever else `loss` needs of a row."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """What the step reports, as far as that is known before the update."""
    groups: list[list[int]] | None = None
    """The rows that need a pass, if not all do. Each list has one prompt, and stays together so as to share it."""


class Objective(ABC, Generic[N]):
    reference: Reference[N] | None = None
    """The reference model's log-probabilities, where the loss needs them."""
    frozen: FrozenModel | None = None
    """The model that `Task.frozen` names, once it is loaded. Call it once for each micro-batch, inside `loss`."""
    has_dropout = True

    def __init__(self, base: ModelSource) -> None:
        self.training = base.manifest.spec.training
        self.beta: float = base.manifest.spec.value("training", "beta")

    def batch(self, policy: Policy, step: int, rows: Rows) -> TrainBatch:
        """Turn a step's global batch into what is trained. It may depend on the weights, the seed and the step."""
        return TrainBatch(rows, self.weights(rows))

    def held_out_batch(self, policy: Policy, rows: Rows) -> TrainBatch:
        """Turn a whole held-out split into what its loss is taken on."""
        return TrainBatch(rows, self.weights(rows))

    @abstractmethod
    def weights(self, rows: Rows) -> Floats:
        """Return each row's weight in the loss of a global batch, or of a whole split."""

    @abstractmethod
    def loss(self, runner: N, rows: Sequence[Row], weights: Tensor) -> tuple[Tensor, Tensor]:
        """Run the forward pass. Returns a micro-batch's part of the loss, and a score for each of its rows."""

    def step_metrics(self, rows: Rows, scores: Floats) -> dict[str, Any]:
        """Compute what a step reports beside its loss, from the scores of its rows."""
        return {}

    def eval_metrics(self, rows: Rows, scores: Floats, loss: float) -> dict[str, Any]:
        """Compute what an evaluation reports beside its loss."""
        return self.step_metrics(rows, scores)
