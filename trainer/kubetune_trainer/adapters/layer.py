"""What an adapter puts in place of a linear layer."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kubetune_api.spec.model import AdapterSpec


def matrix_of(layer: nn.Module) -> Tensor:
    """A view of a linear layer's weight as [out, in]. GPT-2's Conv1D stores it transposed."""
    weight: Any = layer.weight
    matrix: Tensor = weight.T if isinstance(layer, Conv1D) else weight
    return matrix


class AdaptedLinear(nn.Module, ABC):
    """A frozen layer and a trained change to it. The change's own weights are float32, whatever the layer's are."""

    def __init__(self, base: nn.Module, spec: AdapterSpec) -> None:
        super().__init__()
        self.base: Any = base
        self.spec = spec
        self.out_features, self.in_features = matrix_of(base).shape
        self.dropout = nn.Dropout(spec.dropout)

    @property
    def weight(self) -> Any:
        """Model code sometimes asks a layer's weight for its type or device."""
        return self.base.weight

    @property
    def bias(self) -> Any:
        return self.base.bias

    def new_weight(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.zeros(shape, dtype=torch.float32, device=self.weight.device))

    @abstractmethod
    def reset(self, generator: torch.Generator) -> None:
        """Start afresh, in place, as an adapter that changes nothing."""

    @abstractmethod
    def merged(self, matrix: Tensor) -> Tensor:
        """The float32 matrix that does what this layer does, given the frozen one."""

    @abstractmethod
    def peft_tensors(self) -> dict[str, Tensor]:
        """The weights under the names that peft gives them."""

    @abstractmethod
    def peft_config(self) -> dict[str, Any]:
        """This kind of adapter's part of adapter_config.json."""
