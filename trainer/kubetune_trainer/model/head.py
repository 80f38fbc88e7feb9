"""The language-model head, run on the positions that are asked for, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

from kubetune_api.errors import InputError

LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**28}


class Head:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.layer: nn.Linear = model.get_output_embeddings()
        if not isinstance(self.layer, nn.Linear):
            raise InputError("model.name: this model has no linear language-model head")
        self._dtype = dtype
        self._scale, self._cap = _measure_logit_transform(model, self.layer)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden, *self._weights())

    def cross_entropy(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The summed loss. Only one chunk's logits exist at any time."""
        size = self._chunk_size(hidden)

        def loss_of(index: int, *inputs: Tensor) -> Tensor:
            wanted = targets[index * size : (index + 1) * size]
            return cross_entropy(self._logits(*inputs), wanted, reduction="sum", label_smoothing=smoothing)

        weights = self._weights()
        if not torch.is_grad_enabled():
            return torch.stack([loss_of(index, part, *weights) for index, part in enumerate(hidden.split(size))]).sum()
        loss: Tensor = _ChunkedSum.apply(loss_of, size, hidden, *weights)
        return loss

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The loss at each position, for an objective that is no plain sum. Logits are recomputed rather than kept."""
        weights = self._weights()

        def losses_of(chunk: Tensor, wanted: Tensor) -> Tensor:
            return cross_entropy(self._logits(chunk, *weights), wanted, reduction="none")

        chunks = zip(*(tensor.split(self._chunk_size(hidden)) for tensor in (hidden, targets)), strict=True)
        return torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])

    def _weights(self) -> list[Tensor]:
        """Taken once for all chunks. Calling the layer for each would make ZeRO-3 expect as many on every process."""
        return [weight.to(self._dtype) for weight in (self.layer.weight, self.layer.bias) if weight is not None]

    def _logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _transformed(linear(hidden.to(self._dtype), weight, bias).float(), self._scale, self._cap)

    def _chunk_size(self, hidden: Tensor) -> int:
        return max(1, LOGITS_PER_CHUNK[hidden.device.type] // self.layer.out_features)


class _ChunkedSum(torch.autograd.Function):
    """A sum over chunks that takes each chunk's gradient on the way forward, so that nothing is kept or recomputed."""

    @staticmethod
    def forward(ctx: Any, loss_of: Callable[..., Tensor], size: int, hidden: Tensor, *weights: Tensor) -> Tensor:
        needs = ctx.needs_input_grad[2:]
        weights = tuple(weight.detach().requires_grad_(need) for weight, need in zip(weights, needs[1:], strict=True))
        trained = [weight for weight in weights if weight.requires_grad]
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradients, sums = [], [torch.zeros_like(weight, dtype=torch.float32) for weight in trained]
        for index, chunk in enumerate(hidden.detach().split(size)):
            with torch.set_grad_enabled(any(needs)):
                loss = loss_of(index, chunk.requires_grad_(), *weights)
            total += loss
            if any(needs):
                own, *shared = torch.autograd.grad(loss, [chunk, *trained])
                hidden_gradients.append(own)
                for accumulated, gradient in zip(sums, shared, strict=True):
                    accumulated += gradient
        if any(needs):
            ctx.save_for_backward(torch.cat(hidden_gradients), *sums)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        own, *shared = (gradient * upstream[0] for gradient in ctx.saved_tensors)
        return None, None, own, *(shared.pop(0) if need else None for need in ctx.needs_input_grad[3:])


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
