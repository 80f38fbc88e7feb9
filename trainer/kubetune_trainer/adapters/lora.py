"""LoRA: y = W x + (alpha / rank) B A drop(x)."""

from typing import Any

import torch
from torch import Tensor, nn

from kubetune_api.spec.model import AdapterSpec
from kubetune_trainer.adapters.layer import AdaptedLinear, matrix_of


class LoraLinear(AdaptedLinear):
    def __init__(self, base: nn.Module, spec: AdapterSpec) -> None:
        super().__init__(base, spec)
        self.scale = spec.alpha / spec.rank
        self.lora_A = self.new_weight(spec.rank, self.in_features)
        self.lora_B = self.new_weight(self.out_features, spec.rank)

    @torch.no_grad()
    def reset(self, generator: torch.Generator) -> None:
        bound = self.in_features**-0.5
        self.lora_A.copy_(torch.empty(self.lora_A.shape).uniform_(-bound, bound, generator=generator))
        self.lora_B.zero_()

    def forward(self, x: Tensor) -> Tensor:
        matrix = matrix_of(self.base)
        flat = x.reshape(-1, self.in_features).to(matrix.dtype)
        low = self.dropout(flat) @ self.lora_A.to(flat.dtype).T
        output = (low * self.scale) @ self.lora_B.to(flat.dtype).T
        if self.bias is not None:
            output = output + self.bias
        # The frozen product accumulates onto the update, in float32 inside the kernel, and the sum is rounded once.
        # Added to a product that is already rounded to bfloat16, as peft adds it, a small update is lost.
        result: Tensor = output.addmm_(flat, matrix.T).view(*x.shape[:-1], self.out_features)
        return result

    def merged(self, matrix: Tensor) -> Tensor:
        return torch.addmm(matrix, self.lora_B, self.lora_A, alpha=self.scale)

    def peft_tensors(self) -> dict[str, Tensor]:
        return {"lora_A.weight": self.lora_A, "lora_B.weight": self.lora_B}

    def peft_config(self) -> dict[str, Any]:
        spec = self.spec
        return {"peft_type": "LORA", "r": spec.rank, "lora_alpha": spec.alpha, "lora_dropout": spec.dropout}
