"""Computes the low-rank layers that read one input, such as Q, K and V, in one autograd node.

They share the cast of the input, its dropout mask and the products with A, and their gradients by the input add up
inside the matmuls. Each frozen matrix keeps a matmul of its own: joining those would copy them in every pass where they
are sharded or quantised, and copy the outputs' gradients everywhere.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kubetune_trainer.adapters.layer import AdaptedLinear, LowRankLinear
from kubetune_trainer.model.forward.dropout import RowDropout
from kubetune_trainer.model.weights.linear import matrix_of
from kubetune_trainer.model.weights.quantization import QuantizedLinear

_Waiting = dict[LowRankLinear, tuple[Tensor, Tensor]]
"""The input and the output of each layer that has been computed, and not yet called."""


def join_siblings(model: nn.Module, groups: Iterable[Sequence[AdaptedLinear]]) -> None:
    waiting: _Waiting = {}
    # What a pass that ran out of memory left would keep its whole graph alive.
    model.register_forward_pre_hook(lambda *_: waiting.clear())
    for group in groups:
        joined = _JoinedLayers(layers := [layer for layer in group if isinstance(layer, LowRankLinear)], waiting)
        for layer in layers:
            layer.product = partial(joined.product, layer)  # type: ignore[method-assign]


class _JoinedLayers:
    """The first layer that is called on a tensor computes all, and each of the others then takes its output."""

    def __init__(self, layers: Sequence[LowRankLinear], waiting: _Waiting) -> None:
        self._layers, self._waiting = layers, waiting

    def product(self, layer: LowRankLinear, x: Tensor) -> Tensor:
        if layer not in self._waiting or self._waiting[layer][0] is not x:
            self._waiting |= {each: (x, output) for each, output in zip(self._layers, self._compute(x), strict=True)}
        return self._waiting.pop(layer)[1]

    def _compute(self, x: Tensor) -> Sequence[Tensor]:
        first, frozen = self._layers[0], [layer.base for layer in self._layers]
        flat, kept = first.flattened(x), first.kept_factors
        mask = first.dropout.mask(flat) if isinstance(first.dropout, RowDropout) and first.dropout.training else None
        if mask is None and kept is not None and not torch.is_grad_enabled():
            if not kept:
                downs, ups = zip(*(layer.factors() for layer in self._layers), strict=True)
                kept += [_cat(downs).to(flat.dtype), *(up.to(flat.dtype) for up in ups)]
            biases = [layer.bias_in_product for layer in self._layers]
            return _outputs(frozen, flat, _reduced(flat, kept[0], first.scale), kept[1:], biases)
        scale = first.scale if mask is None else first.scale / (1 - first.dropout.p)
        tensors = [tensor for layer in self._layers for tensor in (*layer.factors(), layer.bias_in_product)]
        outputs: Sequence[Tensor] = _Products.apply(frozen, mask, scale, flat, *tensors)
        return outputs


class _Products(torch.autograd.Function):
    """x Wᵀ + scale (mask x) Aᵀ Bᵀ + bias, for each layer. After x come each layer's A, B and bias."""

    @staticmethod
    def forward(ctx: Any, frozen: list[Any], mask: Tensor | None, scale: float, x: Tensor, *tensors: Any) -> Any:
        downs, ups, biases = (tensors[start::3] for start in range(3))
        down, up = (_cat(factors).to(x.dtype) for factors in (downs, ups))
        ctx.frozen, ctx.scale, ctx.widths = frozen, scale, [len(factor) for factor in ups]
        dropped = x if mask is None else x * mask
        reduced = _reduced(dropped, down, scale)
        # A quantised matrix is unpacked again for the backward pass.
        matrices = [None if isinstance(layer, QuantizedLinear) else matrix_of(layer) for layer in frozen]
        ctx.save_for_backward(mask, dropped, reduced, down, up, *matrices)
        return _outputs(frozen, x, reduced, up.split(ctx.widths), biases)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        mask, dropped, reduced, down, up, *matrices = ctx.saved_tensors
        count, (for_x, *wanted) = len(upstream), ctx.needs_input_grad[3:]
        grad_reduced = torch.empty_like(reduced)
        for part, g, own_up in zip(grad_reduced.chunk(count, 1), upstream, up.split(ctx.widths), strict=True):
            part.addmm_(g, own_up, beta=0, alpha=ctx.scale)
        grads: list[Tensor | None] = [None] * len(wanted)
        if any(wanted[0::3]):
            grads[0::3] = (grad_reduced.T @ dropped).float().chunk(count)
        if any(wanted[1::3]):
            grad_up = up.new_empty(up.shape[::-1])  # A CPU is faster with it transposed.
            for part, g, own in zip(grad_up.split(ctx.widths, 1), upstream, reduced.chunk(count, 1), strict=True):
                part.addmm_(own.T, g, beta=0)
            grads[1::3] = grad_up.float().T.split(ctx.widths)
        grads[2::3] = [g.sum(0) if for_bias else None for g, for_bias in zip(upstream, wanted[2::3], strict=True)]
        if not for_x:
            return None, None, None, None, *grads
        grad_x = grad_reduced @ down
        if mask is not None:
            grad_x.mul_(mask)
        for g, layer, matrix in zip(upstream, ctx.frozen, matrices, strict=True):
            grad_x.addmm_(g, layer.unpack() if matrix is None else matrix)
        return None, None, None, grad_x, *grads


def _reduced(x: Tensor, down: Tensor, scale: float) -> Tensor:
    return x.new_empty(len(x), len(down)).addmm_(x, down.T, beta=0, alpha=scale)


def _outputs(
    frozen: list[Any], x: Tensor, reduced: Tensor, ups: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    outputs = []
    for layer, own, up, bias in zip(frozen, reduced.chunk(len(ups), 1), ups, biases, strict=True):
        delta = own @ up.T if bias is None else torch.addmm(bias.to(x.dtype), own, up.T)
        outputs.append(delta.addmm_(x, (layer.unpack() if isinstance(layer, QuantizedLinear) else matrix_of(layer)).T))
    return tuple(outputs)


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]
