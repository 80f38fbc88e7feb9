"""A fused linear head and cross-entropy. Only the logits of one chunk of positions exist at any time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor
from torch.nn.functional import linear

LOGITS_PER_CHUNK = {"cpu": 2**25, "cuda": 2**28}
LOGITS_IN_FLOAT32 = {"cpu": 2**19, "cuda": 2**28}  # A CPU goes over a chunk in pieces that stay in its cache.

LossKernel = Callable[[Tensor, Tensor, float, bool], Tensor]


def cross_entropy_(logits: Tensor, targets: Tensor, smoothing: float, with_gradients: bool) -> Tensor:
    """Return each position's loss in float32. If asked to, overwrite its logits with the gradient by them."""
    losses = []
    for piece, own in pieces(logits, targets[:, None]):
        wanted = piece.gather(1, own)[:, 0].float()
        if smoothing:
            wanted = wanted.lerp(piece.mean(1, dtype=torch.float32), smoothing)
        probabilities = piece.softmax(1, dtype=torch.float32)
        # The target's probability may underflow, and the largest cannot.
        losses.append(piece.amax(1) - wanted - probabilities.amax(1).log())
        if with_gradients:
            probabilities.scatter_(1, own, probabilities.gather(1, own) - (1 - smoothing))
            piece.copy_(probabilities.sub_(smoothing / piece.shape[1]) if smoothing else probabilities)
    return torch.cat(losses)


def pieces(logits: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    size = max(1, LOGITS_IN_FLOAT32[logits.device.type] // logits.shape[1])
    return zip(logits.split(size), targets.split(size), strict=True)


@dataclass(frozen=True)
class LogitTransform:
    """The scale and the soft cap that a model applies to its head's output."""

    scale: float
    cap: float | None

    def __call__(self, output: Tensor) -> Tensor:
        logits = output if self.scale == 1 else output * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def tempered(self, temperature: float) -> Self:
        """Return the transform that also divides the logits by a temperature."""
        return type(self)(self.scale / temperature, self.cap and self.cap / temperature)

    def backward_(self, grads: Tensor, logits: Tensor) -> Tensor:
        """Turn the gradient of the logits into that of the head's output, in place."""
        grads = grads if self.cap is None else grads.mul_(1 - (logits / self.cap).square_())
        return grads if self.scale == 1 else grads.mul_(self.scale)


class HeadLoss(ABC):
    """A loss at each position. Its `inputs` are the hidden states, the head's weight, and any bias."""

    dtype: torch.dtype
    heads: ClassVar[int] = 1
    """How many heads' logits share a chunk."""

    @abstractmethod
    def _of_chunk_(self, part: slice, output: Tensor, with_gradients: bool) -> Tensor:
        """Return a chunk's losses. If asked to, overwrite the head's output with the gradient by it."""

    def total(self, *inputs: Tensor) -> Tensor:
        return self._losses(inputs, summed=True).sum()

    def each(self, *inputs: Tensor) -> Tensor:
        return self._losses(inputs, summed=False)

    def _losses(self, inputs: tuple[Tensor, ...], summed: bool) -> Tensor:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            losses: Tensor = _Losses.apply(self, summed, *inputs)
            return losses
        return torch.cat([self._of_chunk_(*chunk, with_gradients=False) for chunk in self._chunks(*inputs)])

    def with_gradients(self, inputs: list[Tensor], wanted: list[bool], factors: Tensor | None = None) -> list[Any]:
        """Return the losses, and then each input's gradient, or None, for their sum with these factors."""
        inputs = [tensor.to(self.dtype) for tensor in inputs]
        hidden, weight, *_ = inputs
        gradients = [
            torch.zeros_like(t, dtype=torch.float32) if w else None for t, w in zip(inputs, wanted, strict=True)
        ]
        grad_hidden, grad_weight, grad_bias, *_ = *gradients, None
        losses = []
        for part, grads in self._chunks(*inputs):
            losses.append(self._of_chunk_(part, grads, with_gradients=True))
            if factors is not None:
                grads.mul_(factors[part, None])
            if grad_hidden is not None:
                grad_hidden[part] = grads @ weight
            if grad_weight is not None:
                _add_product_(grad_weight, grads, hidden[part])
            if grad_bias is not None:
                grad_bias += grads.sum(0, dtype=torch.float32)
        return [torch.cat(losses), *gradients]

    def _chunks(self, *inputs: Tensor) -> Iterator[tuple[slice, Tensor]]:
        hidden, *weights = (tensor.to(self.dtype) for tensor in inputs)
        size = max(1, LOGITS_PER_CHUNK[hidden.device.type] // (self.heads * len(weights[0])))
        for start in range(0, max(1, len(hidden)), size):
            part = slice(start, start + size)
            yield part, linear(hidden[part], *weights)


@dataclass(frozen=True)
class CrossEntropy(HeadLoss):
    targets: Tensor
    transform: LogitTransform
    dtype: torch.dtype
    smoothing: float = 0.0
    kernel: LossKernel = cross_entropy_

    def _of_chunk_(self, part: slice, output: Tensor, with_gradients: bool) -> Tensor:
        if self.transform == LogitTransform(1, None):
            return self.kernel(output, self.targets[part], self.smoothing, with_gradients)
        losses = []
        for piece, targets in pieces(output, self.targets[part]):
            logits = self.transform(piece.float())
            losses.append(self.kernel(grads := logits.clone(), targets, self.smoothing, with_gradients))
            if with_gradients:
                piece.copy_(self.transform.backward_(grads, logits))
        return torch.cat(losses)


def _add_product_(total: Tensor, grads: Tensor, hidden: Tensor) -> None:
    if grads.dtype == torch.float32:
        total.addmm_(grads.T, hidden)
    elif grads.dtype == torch.bfloat16:
        total += grads.T @ hidden
    else:  # The sum over thousands of positions may overflow float16, and no loss scale applies here to be lowered.
        excess = (hidden.abs().sum(0, dtype=torch.float32).max() / 2**15).clamp(min=1)
        total.addcmul_(grads.T @ (hidden / excess), excess)


class _Losses(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that no logits are kept or recomputed.

    A position's gradient can be scaled afterwards. That of the head's own weights is a sum over the positions, so
    where their factors differ it has to wait for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, loss: HeadLoss, summed: bool, *inputs: Tensor) -> Tensor:
        ctx.loss, ctx.wanted = loss, list(ctx.needs_input_grad[2:])
        ctx.waits = not summed and any(ctx.wanted[1:])
        if ctx.waits:
            ctx.save_for_backward(*inputs)
            return loss.each(*inputs)
        losses, *gradients = loss.with_gradients(list(inputs), ctx.wanted)
        ctx.save_for_backward(*gradients)
        return cast(Tensor, losses)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (factors,) = upstream
        if ctx.waits:
            return None, None, *ctx.loss.with_gradients(ctx.saved_tensors, ctx.wanted, factors)[1:]
        grad_hidden, *others = ctx.saved_tensors
        grad_hidden = None if grad_hidden is None else grad_hidden * factors[:, None]
        return None, None, grad_hidden, *(None if other is None else other.mul_(factors[:1].sum()) for other in others)
