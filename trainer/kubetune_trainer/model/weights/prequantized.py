"""Reads a checkpoint that is stored quantised as an ordinary one. Each weight is unpacked when it is used.

transformers would unpack the whole model at once, or keep it packed for kernels that have no backward pass.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from kubetune_api.errors import InputError
from kubetune_api.extras import require_extra
from kubetune_trainer.model.weights.deferred import Deferred
from kubetune_trainer.runtime.bnb import bitsandbytes
from kubetune_trainer.runtime.paging import release

_FORMATS = {"mxfp4": "MXFP4", "fp8": "FP8", "fbgemm_fp8": "FP8", "bitsandbytes": "bitsandbytes"}
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_BIAS = 127
# These serve the rounding of activations and of the KV cache, or name a layout.
_UNUSED = ("input_scale", "input_scale_ub", "activation_scale", ".k_scale", ".v_scale", ".kv_scale", ".weight_format")


@dataclass(frozen=True)
class _Packed:
    """A weight, and the names of the stored tensors that `unpack` makes it from."""

    name: str
    shape: tuple[int, ...]
    parts: list[str]
    unpack: Callable[..., Tensor]


@dataclass(frozen=True)
class Prequantized:
    what: str
    """The field and its value, for errors."""
    format: str
    dtype: torch.dtype
    """What the weights are unpacked to."""
    block: tuple[int, ...]
    """The rows and columns that share an FP8 scale, where the config gives them."""

    @classmethod
    def taken_from(cls, config: Any, what: str) -> Self | None:
        """Read a config's quantisation, and leave the config as that of the unpacked model."""
        found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
        if not (settings := next(filter(None, found), None)):
            return None
        method = settings.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in settings else "an unnamed method")
        block = settings.get("weight_block_size")
        if (method, settings.get("format")) == ("compressed-tensors", "float-quantized"):
            groups = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
            block = next(filter(None, (group.get("block_structure") for group in groups)), None)
            method = "compressed-tensors with transforms" if settings.get("transform_config") else "fp8"
        if method not in _FORMATS:
            raise InputError(
                f"{what} is stored quantised by {method}, and only MXFP4, FP8 and bitsandbytes can be unpacked. "
                "Name the model that it was made from"
            )
        config.dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
        return cls(what, _FORMATS[method], config.dtype, tuple(block or ()))

    def require_library(self) -> None:
        if self.format == "bitsandbytes":
            require_extra("quantization", f"{self.what}, which is stored by bitsandbytes,")

    def unpacked(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Replace each weight's codes and scales with one deferred tensor."""
        self.require_library()
        tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_UNUSED)}
        for packed in (*self._mxfp4(stored), *self._fp8(stored), *self._int8(stored), *self._four_bit(stored)):
            if missing := [name for name in packed.parts if name not in tensors]:
                raise InputError(f"{self.what} is stored in {self.format}, but its files have no {missing[0]}")
            read = partial(self._read, packed.unpack, [tensors.pop(name) for name in packed.parts])
            tensors[packed.name] = Deferred.of(packed.shape, self.dtype, read)
        for name, tensor in tensors.items():
            if tensor.ndim > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool:
                raise InputError(f"{self.what} stores {name} in a form that is not {self.format} as kubetune knows it")
        return tensors

    def _read(self, unpack: Callable[..., Tensor], parts: list[Tensor]) -> Tensor:
        weight = unpack(*parts, dtype=self.dtype)
        for part in parts:
            release(part)
        return weight

    def _mxfp4(self, stored: dict[str, Tensor]) -> Iterator[_Packed]:
        for name, codes in stored.items():
            if name.endswith("_blocks") and codes.ndim == 4:
                own, (experts, rows, blocks, size) = name.removesuffix("_blocks"), codes.shape
                yield _Packed(own, (experts, 2 * blocks * size, rows), [name, f"{own}_scales"], _unpack_mxfp4)

    def _fp8(self, stored: dict[str, Tensor]) -> Iterator[_Packed]:
        for name, codes in stored.items():
            if codes.dtype in _FP8 and codes.ndim > 1 and not name.endswith(("_scale", "_scale_inv")):
                scales = f"{name}_scale" if f"{name}_scale" in stored else f"{name}_scale_inv"
                block = self._block_of(name, codes, stored[scales]) if scales in stored else ()
                yield _Packed(name, tuple(codes.shape), [name, scales], partial(_unpack_fp8, block=block))

    def _block_of(self, name: str, codes: Tensor, scales: Tensor) -> tuple[int, ...]:
        """Find the rows and columns that share a scale. The last block of a matrix may be cut short."""
        grid, shape = _as_grid(scales, codes).shape[-2:], codes.shape[-2:]
        for block in filter(None, (self.block, tuple(size // count for size, count in zip(shape, grid, strict=True)))):
            if all(
                side > 0 and -(-size // side) == count for size, side, count in zip(shape, block, grid, strict=True)
            ):
                return block
        raise InputError(f"{self.what} has {list(grid)} scales for {name}, which do not fit its shape, {list(shape)}")

    def _int8(self, stored: dict[str, Tensor]) -> Iterator[_Packed]:
        for name, codes in stored.items():
            if self.format == "bitsandbytes" and name.endswith(".weight") and codes.dtype == torch.int8:
                yield _Packed(name, tuple(codes.shape), [name, f"{name.removesuffix('weight')}SCB"], _unpack_int8)

    def _four_bit(self, stored: dict[str, Tensor]) -> Iterator[_Packed]:
        states: dict[str, list[str]] = defaultdict(list)
        for owner, found, key in (name.rpartition(".weight.") for name in stored):
            if found:
                states[f"{owner}.weight"].append(key)
        for name, keys in states.items():
            for described in (stored[f"{name}.{key}"] for key in keys if key.startswith("quant_state.")):
                shape = tuple(json.loads(bytes(described.tolist()))["shape"])
                parts = [name, *(f"{name}.{key}" for key in keys)]
                yield _Packed(name, shape, parts, partial(_unpack_four_bit, keys=keys))


def _unpack_mxfp4(codes: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    """Each byte is two E2M1 values, the low half first, and each block has a power of two. Gives [experts, in, out]."""
    levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)])
    pairs = torch.cartesian_prod(levels, levels).flip(1)
    stack = torch.empty(len(codes), 2 * codes.shape[2:].numel(), codes.shape[1], dtype=dtype)
    for matrix, own, powers in zip(stack, codes, exponents, strict=True):
        values = torch.nn.functional.embedding(own.int(), pairs).flatten(2)
        matrix.copy_(values.mul_(_as_floats(powers)[..., None]).flatten(1).T)
    return stack


def _unpack_fp8(codes: Tensor, scales: Tensor, block: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    weight, (rows, columns) = torch.empty(codes.shape, dtype=dtype), codes.shape[-2:]
    each = (tensor.view(-1, *tensor.shape[-2:]) for tensor in (weight, codes, _as_grid(_as_floats(scales), codes)))
    for matrix, own, grid in zip(*each, strict=True):
        spread = grid.repeat_interleave(block[1], 1)[:, :columns].repeat_interleave(block[0], 0)[:rows]
        matrix.copy_(spread.mul_(own.float()))
    return weight


def _as_grid(scales: Tensor, codes: Tensor) -> Tensor:
    """Give scales a dimension for each of the weight's. There may be one for a whole matrix, or for each row."""
    if scales.numel() == 1:
        return scales.reshape(()).expand(*codes.shape[:-2], 1, 1)
    return scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))


def _as_floats(scales: Tensor) -> Tensor:
    """A scale in one unsigned byte is a biased exponent."""
    return (scales.float() - _EXPONENT_BIAS).exp2() if scales.dtype == torch.uint8 else scales.float()


def _unpack_int8(codes: Tensor, largest: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * (largest.float()[:, None] / 127)).to(dtype)


def _unpack_four_bit(codes: Tensor, *state: Tensor, keys: list[str], dtype: torch.dtype) -> Tensor:
    functional = bitsandbytes().functional
    described = functional.QuantState.from_dict(dict(zip(keys, state, strict=True)), codes.device)
    # As one row, because the AVX-512 kernel takes the wrong scales where a block spans two.
    shape, described.shape, described.dtype = described.shape, (1, described.shape.numel()), dtype
    weight: Tensor = functional.dequantize_4bit(codes, described)
    return weight.view(shape)
