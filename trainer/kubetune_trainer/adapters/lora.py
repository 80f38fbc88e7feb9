"""LoRA, asymmetric LoRA and DoRA."""

import re
from typing import Any, Self

import torch
from torch import Tensor, nn

from kubetune_api.errors import InputError
from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.adapters.layer import AdapterInit, LowRankLinear
from kubetune_trainer.model.weights.experts import Stack

GATE_UP = r".*\.gate_up_proj"
"""The pattern by which peft gives a fused gate and up projection another rank and alpha than the other layers."""


class LoraLinear(LowRankLinear):
    """y = W x + (alpha / rank) B A drop(x)."""

    peft_names = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight"}

    def __init__(self, base: nn.Module | Stack, spec: AdapterSpec) -> None:
        super().__init__(base, spec)
        self.scale = spec.alpha / spec.rank
        self.lora_A = self.new_weight(spec.rank, self.in_features)
        self.lora_B = self.new_weight(self.out_features, spec.rank)

    @torch.no_grad()
    def reset(self, start: AdapterInit) -> None:
        self.lora_A.copy_(self._draw_a(start.generator))
        self.lora_B.zero_()

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.lora_A, self.lora_B

    @classmethod
    def peft_config(cls, layers: dict[str, Self]) -> dict[str, Any]:
        specs = {bool(re.fullmatch(GATE_UP, name)): layer.spec for name, layer in layers.items()}
        usual, fused = specs[min(specs)], specs[max(specs)]
        config = {"peft_type": "LORA", "r": usual.rank, "lora_alpha": usual.alpha}
        patterns = {"rank_pattern": {GATE_UP: fused.rank}, "alpha_pattern": {GATE_UP: fused.alpha}}
        return config if usual == fused else config | patterns

    def _draw_a(self, generator: torch.Generator) -> Tensor:
        bound = self.in_features**-0.5
        return torch.empty(self.lora_A.shape).uniform_(-bound, bound, generator=generator)


class AsymmetricLinear(LoraLinear):
    """A has orthonormal rows and is frozen; only B trains."""

    def __init__(self, base: nn.Module | Stack, spec: AdapterSpec) -> None:
        super().__init__(base, spec)
        if spec.rank > self.in_features:
            raise InputError(
                f"adapter.rank: a layer with {self.in_features} inputs has no {spec.rank} orthonormal rows"
            )
        self.lora_A.requires_grad_(False)

    def _draw_a(self, generator: torch.Generator) -> Tensor:
        basis: Tensor = torch.linalg.qr(torch.randn(self.lora_A.mT.shape, generator=generator)).Q
        return basis.mT


class DoraLinear(LoraLinear):
    """LoRA's matrix gives each row's direction, and a trained magnitude its length."""

    peft_names = LoraLinear.peft_names | {"magnitude": "lora_magnitude_vector"}

    def __init__(self, base: nn.Module, spec: AdapterSpec) -> None:
        super().__init__(base, spec)
        self.magnitude = self.new_weight(self.out_features)
        self.kept_norms: Tensor | None = None

    @torch.no_grad()
    def reset(self, start: AdapterInit) -> None:
        super().reset(start)
        self.magnitude.copy_(self.row_norms())

    @property
    def bias_in_product(self) -> None:
        return None

    def forward(self, x: Tensor) -> Tensor:
        product = self.product(x)
        output = product * (self.magnitude / self.row_norms())
        if self.bias is not None:
            output = output + self.bias
        return output.to(product.dtype).view(*x.shape[:-1], self.out_features)

    def merged(self, matrix: Tensor) -> Tensor:
        # The factor is the one that training applied. Were it taken from `matrix`, which may be the unrounded one, each
        # merge would write the rounding of the last into the row lengths.
        return super().merged(matrix) * (self.magnitude / self.row_norms())[:, None]

    @classmethod
    def peft_config(cls, layers: dict[str, Self]) -> dict[str, Any]:
        return super().peft_config(layers) | {"use_dora": True}

    @torch.no_grad()
    def row_norms(self) -> Tensor:
        """Compute the norm of each row of the merged matrix, as a constant to the backward pass."""
        if self.kept_norms is not None:
            return self.kept_norms
        with torch.autocast(self.magnitude.device.type, enabled=False):
            norms: Tensor = torch.linalg.vector_norm(super().merged(self.frozen_matrix()), dim=1)
        return norms.clamp_min(1e-12)
