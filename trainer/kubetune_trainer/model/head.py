"""The language-model head, run on the positions that are asked for, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from kubetune_api.errors import InputError

_LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**28}


class Head:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.layer: nn.Linear = model.get_output_embeddings()
        if not isinstance(self.layer, nn.Linear):
            raise InputError("model.name: this model has no linear language-model head")
        self._dtype = dtype
        self._scale, self._cap = _measure_logit_transform(model, self.layer)

    def logits(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, self._dtype, enabled=self._dtype != torch.float32):
            logits: Tensor = self.layer(hidden).float()
        return _transformed(logits, self._scale, self._cap)

    def cross_entropy(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The summed loss. Only one chunk's logits exist at any time."""
        size = self._chunk_size(hidden)

        def loss_of(chunk: Tensor, index: int) -> Tensor:
            wanted = targets[index * size : (index + 1) * size]
            return cross_entropy(self.logits(chunk), wanted, reduction="sum", label_smoothing=smoothing)

        if not torch.is_grad_enabled():
            return torch.stack([loss_of(chunk, index) for index, chunk in enumerate(hidden.split(size))]).sum()
        trained = [parameter for parameter in self.layer.parameters() if parameter.requires_grad]
        loss: Tensor = _ChunkedSum.apply(loss_of, size, hidden, *trained)
        return loss

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The loss at each position, for an objective that is no plain sum. Logits are recomputed rather than kept."""

        def losses_of(chunk: Tensor, wanted: Tensor) -> Tensor:
            return cross_entropy(self.logits(chunk), wanted, reduction="none")

        chunks = zip(*(tensor.split(self._chunk_size(hidden)) for tensor in (hidden, targets)), strict=True)
        return torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])

    def _chunk_size(self, hidden: Tensor) -> int:
        return max(1, _LOGITS_PER_CHUNK[hidden.device.type] // self.layer.out_features)


class _ChunkedSum(torch.autograd.Function):
    """A sum over chunks that takes each chunk's gradient on the way forward, so that nothing is kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, loss_of: Callable[[Tensor, int], Tensor], size: int, hidden: Tensor, *parameters: Tensor
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradients, parameter_gradients = [], [torch.zeros_like(parameter) for parameter in parameters]
        for index, chunk in enumerate(hidden.detach().split(size)):
            with torch.enable_grad():
                loss = loss_of(chunk.requires_grad_(), index)
            own, *shared = torch.autograd.grad(loss, [chunk, *parameters])
            total += loss
            hidden_gradients.append(own)
            for accumulated, gradient in zip(parameter_gradients, shared, strict=True):
                accumulated += gradient
        ctx.save_for_backward(torch.cat(hidden_gradients), *parameter_gradients)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * upstream[0] for gradient in ctx.saved_tensors)


def _transformed(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits if scale == 1 else logits * scale
    return logits if cap is None else torch.tanh(logits / cap) * cap


@torch.no_grad()
def _measure_logit_transform(model: Any, layer: nn.Linear) -> tuple[float, float | None]:
    """Some models scale or cap the head's output, each under its own setting. Feed known values through, and see."""
    tiny, huge = 2.0**-30, 2.0**40
    known = torch.tensor([tiny, huge, -20.0, 3.0], device=layer.weight.device)

    def substitute(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return known.repeat(output.shape[-1])[: output.shape[-1]].expand(output.shape).clone()

    with layer.register_forward_hook(substitute):
        input_ids = torch.ones(1, 2, dtype=torch.long, device=known.device)
        seen = model(input_ids=input_ids, use_cache=False).logits[0, 0, : len(known)].float()
    scale, top = seen[0].item() / tiny, seen[1].item()
    cap = top if top < scale * huge / 2 else None
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    if not torch.allclose(seen, _transformed(known, scale, cap), rtol=1e-4):
        raise InputError("model.name: this model changes its logits after the head in a way that is not supported")
    return scale, cap
