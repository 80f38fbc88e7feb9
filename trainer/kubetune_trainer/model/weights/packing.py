"""The formats in which frozen matrices are held: bitsandbytes' NF4 with double quantisation, and its int8.

Each matrix is packed by itself, into flat parts. The parts of several matrices of one shape unpack in one kernel.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kubetune_trainer.runtime.bnb import bitsandbytes

_BLOCK, _NESTED_BLOCK = 64, 256


class Format(NamedTuple):
    pack: Callable[[Tensor], Sequence[Tensor]]
    """From a float32 matrix to its parts. The integer ones are nearly all of its size."""
    unpack: Callable[[Sequence[Tensor], int, int, torch.dtype], Tensor]
    """From parts with a row for each matrix, and a matrix's rows and columns, to [matrices, rows, columns]."""
    bytes_per_weight: float


def _pack_nf4(matrix: Tensor) -> Sequence[Tensor]:
    functional = bitsandbytes().functional
    codes, state = functional.quantize_4bit(matrix, blocksize=_BLOCK, compress_statistics=True, quant_type="nf4")
    nested, offset = state.state2, state.offset[None]
    return _padded(codes, _BLOCK // 2), _padded(state.absmax, _NESTED_BLOCK), nested.absmax, nested.code, offset


def _unpack_nf4(parts: Sequence[Tensor], rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    codes, scale_codes, nested_scales, levels, offsets = parts
    count, blocks, kernels = len(codes), -(-rows * columns // _BLOCK), torch.ops.bitsandbytes
    scales = kernels.dequantize_blockwise(
        scale_codes.flatten(), nested_scales.flatten(), levels[0], _NESTED_BLOCK, torch.float32
    )
    scales = scales.view(count, -1)[:, :blocks] + offsets
    weights: Tensor = kernels.dequantize_4bit(
        codes.view(-1, 1), scales.flatten(), _BLOCK, "nf4", (count * blocks, _BLOCK), dtype
    )
    return weights.view(count, -1)[:, : rows * columns].view(count, rows, columns)


def _padded(part: Tensor, multiple: int) -> Tensor:
    """Fill up the last block, so that the next matrix begins with a new one."""
    return nn.functional.pad(part.flatten(), (0, -part.numel() % multiple))


def _pack_int8(matrix: Tensor) -> Sequence[Tensor]:
    codes, largest, _ = bitsandbytes().functional.int8_vectorwise_quant(matrix.half())
    return codes.flatten(), largest.float() / 127


def _unpack_int8(parts: Sequence[Tensor], rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    codes, scales = parts[0].view(-1, rows, columns), parts[1][..., None]
    return torch.mul(codes, scales, out=torch.empty_like(codes, dtype=dtype))  # in one kernel


FORMATS = {"nf4": Format(_pack_nf4, _unpack_nf4, 0.516), "int8": Format(_pack_int8, _unpack_int8, 1)}
