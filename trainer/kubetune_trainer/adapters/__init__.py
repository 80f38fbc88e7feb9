"""Decides what trains. A kind of adapter is one `AdaptedLinear`; `none` adapts no layer and trains every weight."""

from typing import Any

import torch
from torch import nn

from kubetune_api.spec import Spec
from kubetune_trainer.adapters.layer import AdaptedLinear, matrix_of
from kubetune_trainer.adapters.lora import LoraLinear
from kubetune_trainer.adapters.targets import find_targets
from kubetune_trainer.seeding import derive_seed

_LAYERS: dict[str, type[AdaptedLinear]] = {"lora": LoraLinear}


class Adapter:
    """Attaches to a frozen model, in place."""

    def __init__(self, model: Any, spec: Spec) -> None:
        self._model = model
        self.layers: dict[str, AdaptedLinear] = {}
        if spec.adapter.type == "none":
            model.requires_grad_(True)
            return
        for name in find_targets(model, spec.adapter.target_modules):
            layer = _LAYERS[spec.adapter.type](model.get_submodule(name), spec.adapter)
            layer.reset(torch.Generator().manual_seed(derive_seed(spec.training.seed, "adapter", 0, name)))
            model.set_submodule(name, layer)
            self.layers[name] = layer

    @staticmethod
    def weights_dtype(spec: Spec, arithmetic: torch.dtype) -> torch.dtype:
        """The type to load the model in. Weights that will train must not be rounded on the way in."""
        return torch.float32 if spec.adapter.type == "none" else arithmetic

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self._model.named_parameters() if parameter.requires_grad}

    def target_names(self) -> list[str]:
        """Names that pick exactly the adapted layers: their last parts, as servers expect, where those are enough."""
        endings = {name.rpartition(".")[2] for name in self.layers}
        picked = {name for name, _ in self._model.named_modules() if name.rpartition(".")[2] in endings}
        return sorted(endings if picked == self.layers.keys() else self.layers)

    @torch.no_grad()
    def merge_and_detach(self, dtype: torch.dtype) -> None:
        """Leave a plain model. Each merged weight is computed in float32 and rounded once, to `dtype`."""
        for name, layer in self.layers.items():
            merged = layer.merged(matrix_of(layer.base).float())
            layer.base.weight.data = torch.empty_like(layer.base.weight, dtype=dtype)
            matrix_of(layer.base).copy_(merged)
            self._model.set_submodule(name, layer.base)
        self.layers = {}
