"""Finds the layers to adapt by their type, in any architecture."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from kubetune_api.errors import InputError


def find_targets(model: Any, wanted: list[str] | None) -> list[str]:
    head = model.get_output_embeddings()
    linear = [name for name, module in model.named_modules() if module is not head and _is_linear(module)]
    for target in wanted or ():
        if not any(_matches(name, target) for name in linear):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise InputError(f"adapter.targetModules: {target} matches no layer that can be adapted. Those are {known}")
    return [name for name in linear if wanted is None or any(_matches(name, target) for target in wanted)]


def _matches(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


@torch.no_grad()
def _is_linear(module: nn.Module) -> bool:
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear | Conv1D)
    # A subclass may be a plain product under another name, or something else, such as a router of experts.
    x = module.weight.new_ones(1, module.in_features)
    try:
        return torch.allclose(module(x), nn.Linear.forward(module, x), rtol=1e-2, atol=1e-3)
    except (TypeError, RuntimeError, ValueError):
        return False
