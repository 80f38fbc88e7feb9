"""Frozen linear layers and experts in 4 or 8 bits.

bitsandbytes packs and unpacks the weights; the matmul is an ordinary one with the unpacked matrix. Its own layers
would also round activations (int8), which no unquantised export could reproduce, and on some CPUs one evaluation
leaves them with no backward pass (nf4).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kubetune_trainer.model.weights.experts import Stack
from kubetune_trainer.model.weights.linear import matrix_of
from kubetune_trainer.model.weights.packing import FORMATS
from kubetune_trainer.runtime.heartbeat import tick
from kubetune_trainer.runtime.paging import release

Unpack = Callable[[], Tensor]
Assign = Callable[[Tensor, Tensor], object]
"""Sets a frozen weight, of which this rank may hold a shard, to a whole value."""


@dataclass(frozen=True)
class Quantization:
    kind: str
    merged_rank: int = 0
    """The rank of the adapter that has been merged into the matrix, if one has."""

    def round_trip(self, matrices: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        """Quantise and dequantise a matrix or a stack of them, on `device`, since kernels may round differently."""
        result = torch.empty(matrices.shape, dtype=dtype, device=matrices.device)
        for matrix, rounded in zip(_each(matrices), _each(result), strict=True):
            parts, factors = self.pack(matrix, device, dtype)
            rounded.copy_(self.unpack([p[None] for p in parts], [f[None] for f in factors], matrix.shape, dtype)[0])
        return result

    def pack(
        self, matrix: Tensor, device: torch.device, dtype: torch.dtype
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the format's parts, and after a merge the two factors of a correction to them."""
        matrix = matrix.detach().to(device, torch.float32).contiguous()
        parts = FORMATS[self.kind].pack(matrix)
        if not self.merged_rank:
            return parts, ()
        # Merged updates are mostly smaller than the gap between two levels, so packing alone would undo the training so
        # far. But they have low rank, and stand out in what packing leaves over. Keep that, at about a bit a weight.
        rank = max(2 * self.merged_rank, matrix.numel() // (16 * sum(matrix.shape)))
        left_over = matrix - self.unpack([part[None] for part in parts], (), matrix.shape, torch.float32)[0]
        return parts, [factor.to(dtype) for factor in _low_rank(left_over, rank)]

    def unpack(
        self, parts: Sequence[Tensor], factors: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """Unpack several matrices, given what `pack` returned for them, stacked."""
        matrices = FORMATS[self.kind].unpack(parts, shape[-2], shape[-1], dtype)
        if factors and len(matrices) == 1:
            matrices[0].addmm_(factors[0][0], factors[1][0])
        elif factors:
            matrices.baddbmm_(*factors)
        return matrices


def _each(matrices: Tensor) -> Sequence[Tensor]:
    return matrices.unbind() if matrices.ndim == 3 else [matrices]


def _low_rank(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Factor out a matrix's strongest directions, by subspace iteration. It is deterministic."""
    basis = torch.randn(len(matrix), min(rank, *matrix.shape), generator=torch.Generator().manual_seed(0)).to(matrix)
    for _ in range(3):
        basis = torch.linalg.qr(matrix @ torch.linalg.qr(matrix.T @ basis).Q).Q
    return basis, basis.T @ matrix


class PackedMatrices(nn.Module):
    """One frozen matrix or a stack of them, packed.

    The bulk is in integer parameters, which FSDP shards and gathers like any other, and never casts. Nothing is packed
    before `place`, so that a sharded model is never whole on one device.
    """

    def __init__(self, matrices: Tensor, quantization: Quantization, device: torch.device, dtype: torch.dtype) -> None:
        """Take [out, in] or [matrices, out, in], to be unpacked on `device` in `dtype`."""
        super().__init__()
        self.device, self.dtype = device, dtype
        self._count, self._matrix_shape = matrices.shape[:-2].numel(), matrices.shape[-2:]
        self._quantization, self._waiting = quantization, [matrices.detach()]
        self._bulk: list[str] = []
        self._scales: Sequence[Tensor] = ()
        self._factors: Sequence[Tensor] = ()

    def place(self) -> list[nn.Parameter]:
        """Pack the matrices, unless that has been done. Returns the new parameters."""
        if not self._waiting:
            return []
        for index, part in enumerate(self._packed(self._waiting.pop())):
            self._bulk.append(f"codes_{index}")
            self.register_parameter(self._bulk[-1], nn.Parameter(part, requires_grad=False))
        return list(self.parameters())

    def repack(self, matrices: Tensor, quantization: Quantization, assign: Assign) -> None:
        self._quantization = quantization
        for name, part in zip(self._bulk, self._packed(matrices.detach()), strict=True):
            assign(getattr(self, name), part)

    def unpack(self, which: slice = slice(None)) -> Tensor:
        """Unpack some of the matrices, as [matrices, out, in]."""
        self.place()
        parts = [*(getattr(self, name).view(self._count, -1) for name in self._bulk), *self._scales]
        factors = [factor[which] for factor in self._factors]
        return self._quantization.unpack([part[which] for part in parts], factors, self._matrix_shape, self.dtype)

    def _packed(self, matrices: Tensor) -> list[Tensor]:
        """Pack them one at a time, and keep the small parts. Returns the bulk, in columns that shard evenly."""
        packed = [self._quantization.pack(matrix, self.device, self.dtype) for matrix in _each(matrices)]
        release(matrices if matrices.is_contiguous() else matrices.mT)
        tick()
        parts, self._factors = (list(map(torch.stack, zip(*side, strict=True))) for side in zip(*packed, strict=True))
        self._scales = [part for part in parts if part.is_floating_point()]
        return [part.view(-1, 1) for part in parts if not part.is_floating_point()]


class QuantizedStack(PackedMatrices):
    """Takes the place of a stack of experts, and is indexed as that parameter was."""

    def __init__(self, stack: Stack, quantization: Quantization, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(stack.oriented(stack.weight), quantization, device, dtype)
        self.shape, self._is_transposed = stack.weight.shape, stack.is_transposed

    def install(self, stack: Stack) -> None:
        delattr(stack.experts, stack.attribute)
        stack.experts.add_module(stack.attribute, self)

    def __getitem__(self, experts: int | slice) -> Tensor:
        matrices = self.unpack(experts) if isinstance(experts, slice) else self.unpack(slice(experts, experts + 1))[0]
        return matrices.mT if self._is_transposed else matrices


class QuantizedLinear(nn.Module):
    def __init__(self, layer: Any, quantization: Quantization, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype
        self.bias = layer.bias
        self.out_features, self.in_features = matrix_of(layer).shape
        self._transposed = isinstance(layer, Conv1D)
        self.packed = PackedMatrices(matrix_of(layer), quantization, device, dtype)

    def unpack(self) -> Tensor:
        return self.packed.unpack()[0]

    @property
    def weight(self) -> Tensor:
        """The dequantised weight, for model code that reads it instead of calling the layer."""
        return self.unpack().T if self._transposed else self.unpack()

    def add_product(self, onto: Tensor, flat: Tensor) -> Tensor:
        result: Tensor = _AddProduct.apply(onto, flat, self.unpack)
        return result

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2).to(self.dtype)
        onto = flat.new_zeros(()) if self.bias is None else self.bias.to(self.dtype)
        return self.add_product(onto, flat).view(*x.shape[:-1], self.out_features)


class _AddProduct(torch.autograd.Function):
    """onto + x Wᵀ. It unpacks W again for the backward pass, where autograd would keep every layer's unpacked copy."""

    @staticmethod
    def forward(ctx: Any, onto: Tensor, flat: Tensor, unpack: Unpack) -> Tensor:
        ctx.unpack, ctx.shape = unpack, onto.shape
        return torch.addmm(onto, flat, unpack().T)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (for_onto, for_flat, _) = upstream, ctx.needs_input_grad
        return (
            gradient.sum_to_size(ctx.shape) if for_onto else None,
            gradient @ ctx.unpack() if for_flat else None,
            None,
        )
