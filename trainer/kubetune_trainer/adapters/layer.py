"""The base class of the layers that an adapter puts in place of a linear layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.model.weights.experts import Stack
from kubetune_trainer.model.weights.linear import matrix_of
from kubetune_trainer.model.weights.quantization import QuantizedLinear
from kubetune_trainer.model.weights.tensors import assign


@dataclass(frozen=True)
class AdapterInit:
    """What an adapter is initialised from: at the start of a run, or after a ReLoRA merge."""

    generator: torch.Generator
    merges: int = 0
    mora_types: int = 2


class AdaptedLinear(nn.Module, ABC):
    """A frozen linear layer plus a trained delta. The delta's own weights are always float32."""

    peft_names: ClassVar[dict[str, str]]
    """The name that peft gives each of the adapter's weights."""

    def __init__(self, base: nn.Module | Stack, spec: AdapterSpec) -> None:
        """Wrap `base`. `spec` has every default resolved."""
        super().__init__()
        self.base: Any = base
        self.spec = spec
        *self._experts, self.out_features, self.in_features = (
            base if isinstance(base, Stack) else matrix_of(base)
        ).shape
        self.dropout = nn.Dropout(spec.dropout)
        self.rounding: Callable[[Tensor], Tensor] | None = None
        """Until the frozen layer is on its device: applies the rounding or quantisation that it will get there."""

    # What each kind of adapter defines

    @abstractmethod
    def reset(self, start: AdapterInit) -> None:
        """Reinitialise the weights in place, so that the delta is zero."""

    @abstractmethod
    def delta(self, flat: Tensor) -> Tensor:
        """Compute what the adapter adds to the output, in the input's dtype: [tokens, in] to [tokens, out]."""

    @abstractmethod
    def merged(self, matrix: Tensor) -> Tensor:
        """Return the float32 matrix that does what this layer does, given the frozen one."""

    @classmethod
    @abstractmethod
    def peft_config(cls, layers: dict[str, Self]) -> dict[str, Any]:
        """Return this adapter type's part of adapter_config.json."""

    def enter_cycle(self, start: AdapterInit) -> None:
        """Update any setting that depends on the number of ReLoRA merges."""

    @classmethod
    def penalty(cls, layers: Sequence[Self]) -> Tensor | None:
        """Return a regularisation term that depends on the weights alone, if this adapter type has one."""
        return None

    @classmethod
    def check_length(cls, spec: AdapterSpec, total_steps: int) -> None:
        """Refuse a run that is too short for the adapter's own schedule."""

    @classmethod
    def after_update(cls, layers: Sequence[Self], step: int, total_steps: int) -> None:
        """Run after the optimizer step, while its gradients are still there."""

    def peft_tensors(self) -> dict[str, Tensor]:
        return {theirs: getattr(self, ours) for ours, theirs in self.peft_names.items()}

    def load_peft_tensors(self, tensors: dict[str, Tensor], what: str) -> None:
        for ours, theirs in self.peft_names.items():
            assign(getattr(self, ours), tensors[theirs], f"{what}.{theirs}")

    # What they share

    def install(self, model: nn.Module, name: str) -> None:
        model.set_submodule(name, self)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x).view(*x.shape[:-1], self.out_features)

    def product(self, x: Tensor) -> Tensor:
        """Compute the frozen layer's output with the delta added: [tokens, out]."""
        flat = self.flattened(x)
        onto = self.delta(self.dropout(flat))
        if self.bias_in_product is not None:
            onto = onto + self.bias_in_product.to(flat.dtype)
        return self.add_frozen_product(onto, flat)

    def flattened(self, x: Tensor) -> Tensor:
        dtype = self.base.dtype if isinstance(self.base, QuantizedLinear) else self.base.weight.dtype
        return x.reshape(-1, self.in_features).to(dtype)

    def add_frozen_product(self, onto: Tensor, flat: Tensor) -> Tensor:
        """Add the frozen layer's matmul onto the delta. It accumulates in float32 and rounds once.

        Added to a product that is already rounded to bfloat16, as peft adds it, a small change is lost.
        """
        if isinstance(self.base, QuantizedLinear):
            return self.base.add_product(onto, flat)
        return onto.addmm_(flat, matrix_of(self.base).T)

    def frozen_matrix(self) -> Tensor:
        """Return the frozen matrix as the layer computes with it: rounded or dequantised, in float32."""
        matrix = self.base.unpack() if isinstance(self.base, QuantizedLinear) else matrix_of(self.base)
        return (self.rounding(matrix) if self.rounding else matrix).float()

    def own_tensors(self) -> dict[str, Tensor]:
        """Return the adapter's parameters and buffers, without the frozen layer's."""
        return dict(self.named_parameters(recurse=False)) | dict(self.named_buffers(recurse=False))

    def new_weight(self, *shape: int) -> nn.Parameter:
        """Make a weight of this shape, or on a stack one for each expert."""
        return nn.Parameter(torch.zeros(*self._experts, *shape, dtype=torch.float32, device=self.base.weight.device))

    @property
    def weight(self) -> Any:
        """The frozen weight, which model code sometimes asks for its dtype or device."""
        return self.base.weight

    @property
    def bias(self) -> Any:
        return self.base.bias

    @property
    def bias_in_product(self) -> Any:
        return self.bias


class LowRankLinear(AdaptedLinear):
    """A layer whose delta is scale B A x."""

    scale: float
    kept_factors: list[Tensor] | None = None
    """While the weights stay as they are: where a pass may leave what it has made of A and B."""

    @abstractmethod
    def factors(self) -> tuple[Tensor, Tensor]:
        """Return A and B."""

    def delta(self, flat: Tensor) -> Tensor:
        down, up = self.factors()
        return flat @ down.to(flat.dtype).T @ (up * self.scale).to(flat.dtype).T

    def merged(self, matrix: Tensor) -> Tensor:
        down, up = self.factors()
        return torch.addmm(matrix, up, down, alpha=self.scale)
