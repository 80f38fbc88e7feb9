"""Adapters on a stack of fused experts: each expert has an A and a B of its own."""

import torch
from torch import Tensor, nn

from kubetune_api.errors import InputError
from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.adapters.lora import AsymmetricLinear, LoraLinear
from kubetune_trainer.model.forward.dropout import RowDropout
from kubetune_trainer.model.forward.experts import LowRank, adapter_name, use_grouped_products
from kubetune_trainer.model.weights.experts import Stack


class LoraExperts(LoraLinear):
    """It is never called: the experts' forward pass asks it for its term."""

    def __init__(self, base: Stack, spec: AdapterSpec, half: int | None = None) -> None:
        """With `half`, only B's rows for the gate (0) or for the up projection (1) train."""
        super().__init__(base, spec)
        self._half = half

    def install(self, model: nn.Module, name: str) -> None:
        self.base.experts.add_module(adapter_name(self.base), self)
        use_grouped_products(self.base.experts)

    def low_rank(self, tokens: int) -> LowRank:
        down, up = self.factors()
        if self._half is not None:
            rows = torch.arange(self.out_features, device=up.device)[:, None]
            halves = rows // (self.out_features // 2) if self.base.experts.is_concatenated else rows % 2
            up = torch.where(halves == self._half, up, up.detach())
        if not (isinstance(self.dropout, RowDropout) and self.dropout.training):
            return LowRank(down, up, self.scale, None)
        mask = self.dropout.mask(down.new_empty(()).expand(tokens, self.in_features))
        return LowRank(down, up, self.scale / (1 - self.dropout.p), mask)

    def merged(self, matrix: Tensor) -> Tensor:
        return torch.baddbmm(matrix, self.lora_B, self.lora_A, alpha=self.scale)

    def peft_tensors(self) -> dict[str, Tensor]:
        """peft has A's rows by expert and then rank, and B's columns by rank and then expert."""
        return {"lora_A.weight": self.lora_A.flatten(0, 1), "lora_B.weight": self.lora_B.permute(1, 2, 0).flatten(1)}

    def load_peft_tensors(self, tensors: dict[str, Tensor], what: str) -> None:
        for key, own in self.peft_tensors().items():
            if (shape := tensors[key].shape) != own.shape:
                raise InputError(f"{what}.{key} has the shape {list(shape)}, but the model needs {list(own.shape)}")
        down = tensors["lora_A.weight"].reshape(self.lora_A.shape)
        up = tensors["lora_B.weight"].unflatten(1, (-1, len(down))).permute(2, 0, 1)
        super().load_peft_tensors({"lora_A.weight": down, "lora_B.weight": up}, what)


class AsymmetricExperts(LoraExperts, AsymmetricLinear):
    """Each expert's A has orthonormal rows and is frozen."""


def peft_layer_names(stacks: list[str]) -> dict[str, str]:
    """Name adapted stacks, given in their model's order, as peft does. It wraps their module once for each."""
    names: dict[str, str] = {}
    for name in reversed(stacks):
        wrapper = name.rpartition(".")[0]
        names[name] = f"{wrapper}.base_layer" if wrapper in names.values() else wrapper
    return names
