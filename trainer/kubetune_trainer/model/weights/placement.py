"""Moves a stored model to its device, in its compute dtype."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kubetune_trainer.model.weights.quantization import PackedMatrices
from kubetune_trainer.model.weights.rounding import round_stochastically
from kubetune_trainer.runtime.paging import release


class Placement:
    """Moves a model to its device, a part at a time. The `exact` tensors become float32 and the others `dtype`."""

    def __init__(
        self, model: Any, exact: Iterable[Tensor], merged: dict[Tensor, str], device: torch.device, dtype: torch.dtype
    ) -> None:
        """Plan each weight's dtype. `merged` names those that hold earlier merges, which are rounded stochastically."""
        self.dtype, self._device, self._merged = dtype, device, merged
        # LayerNorm takes any input with float32 weights, but not float32 input with others.
        norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm))
        parts = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        self.keep_in_fp32 = {weight for name, weight in model.named_parameters() if any(part in name for part in parts)}
        precise = {*exact, *self.keep_in_fp32, *(weight for norm in norms for weight in norm.parameters())}
        self._waiting = {weight: torch.float32 if weight in precise else dtype for weight in model.parameters()}
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)

    def move(self, module: nn.Module) -> list[nn.Parameter]:
        """Move a module's weights, and pack the quantised ones. Returns those that had not moved before."""
        moved = [weight for weight in module.parameters() if weight in self._waiting]
        for weight in moved:
            stored, dtype = weight.data, self._waiting.pop(weight)
            source = stored
            if weight in self._merged:
                source = round_stochastically(stored.to(self._device), dtype, self._merged[weight])
            # Always a copy: a view of a file has that file's alignment, on which a matmul's last bit can depend.
            weight.data = source.to(self._device, dtype if stored.is_floating_point() else None, copy=True)
            release(stored)
        packed = [part for part in module.modules() if isinstance(part, PackedMatrices)]
        return moved + [weight for part in packed for weight in part.place()]
