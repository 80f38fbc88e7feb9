"""A second model beside the one that trains: a teacher, or the model that the run started from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.runtime.world import peer_errors

T = TypeVar("T")


@dataclass(frozen=True)
class FrozenModel:
    """None of its weights needs a gradient, so a pass through it keeps no activations."""

    runner: DecoderRunner
    _with_weights: Callable[[Callable[[], None]], None]
    """Makes a call with any sharded weights gathered."""

    def forward(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function(runner, *arguments)`. If the model is sharded, every rank must make the same passes."""
        results: list[T] = []  # FSDP must not see them, or it would prepare a backward pass for those with gradients.
        with peer_errors():
            self._with_weights(lambda: results.append(function(self.runner, *arguments)))
        return results[0]
