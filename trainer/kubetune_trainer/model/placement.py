"""Turns a model as it is stored into the one that computes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def place(model: Any, exact: Iterable[Tensor], device: torch.device, dtype: torch.dtype) -> None:
    """Move the model to its device. The `exact` tensors become float32 and the other weights `dtype`."""
    # LayerNorm takes any input with float32 weights, but not float32 input with others.
    norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm))
    precise = {id(tensor) for tensor in exact} | {id(weight) for norm in norms for weight in norm.parameters()}
    delicate = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    for name, weight in model.named_parameters():
        wanted = torch.float32 if id(weight) in precise or any(part in name for part in delicate) else dtype
        # Always a copy: a view of a mapped file has that file's alignment, on which a product's last bit can depend.
        weight.data = weight.data.to(device, wanted if weight.is_floating_point() else weight.dtype, copy=True)
    model.to(device)
