"""Attention that keeps rows apart, whether they are packed or padded."""

from inspect import signature
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from kubetune_trainer.model.forward.batch_info import PackedBatchInfo
from kubetune_trainer.model.forward.dropout import seed_device, uncompiled
from kubetune_trainer.model.forward.kv_cache import KVCache
from kubetune_trainer.model.kernels.tiled_attention import LONGEST_ROW, TiledAttention, tiles_of
from kubetune_trainer.model.positions.modeling_positioned_llama import Alibi
from kubetune_trainer.runtime.device import to_device

PACKED_ATTENTION = "kubetune_rows"
PADDED_ATTENTION = "kubetune_padded"
_VARLEN_TAKES_GROUPS = "enable_gqa" in signature(varlen_attn).parameters  # not in torch 2.11


@uncompiled
def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    *,
    batch_info: PackedBatchInfo,
    kv_cache: KVCache | None = None,
    alibi: Alibi | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if unusual := [name for name in ("softcap", "s_aux", "position_bias") if extras.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {unusual[0]}")
    window, dtype, sharing = attention_mask, value.dtype, batch_info.sharing
    if kv_cache and kv_cache.is_decoding:
        return kv_cache.attend(query, key, value, window, scaling), None
    if kv_cache:
        kv_cache.store(key, value, sharing)
    if (
        batch_info.tiled
        and not (alibi or dropout)
        and max(batch_info.lengths) <= min(LONGEST_ROW, window or LONGEST_ROW)
    ):
        return _attend_in_tiles([query.to(dtype), key, value], batch_info, scaling)[None], None
    working_type = torch.float32 if query.is_cpu else dtype  # the CPU's bfloat16 kernel is the slower one
    tensors = [tensor.to(working_type) for tensor in (query, key, value)]
    if sharing:
        tensors = [sharing.spread(tensor.squeeze(0).transpose(0, 1)).transpose(0, 1)[None] for tensor in tensors]
    if batch_info.flash and not (alibi or dropout):
        output = _attend_all(tensors, batch_info, window, scaling)
    else:
        with torch.autocast(query.device.type, enabled=False):
            output = _attend_each(module, tensors, batch_info, alibi, window, dropout, scaling).to(dtype)
    # A view either way: compiled code tells a view from a tensor, and would be compiled for each.
    return (sharing.narrow(output) if sharing else output)[None], None


def _attend_in_tiles(tensors: list[Tensor], batch_info: PackedBatchInfo, scale: float | None) -> Tensor:
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in tensors)
    if sharing := batch_info.sharing:
        k, v = sharing.spread(k.float()), sharing.spread(v.float())  # so that the rows' gradients add up in float32
    tiles = tiles_of(batch_info.lengths, sharing.counts if sharing else batch_info.lengths)
    with torch.autocast("cpu", enabled=False):
        return cast(Tensor, TiledAttention.apply(q, k, v, tiles, scale or q.shape[2] ** -0.5))


def _attend_each(
    module: nn.Module,
    tensors: list[Tensor],
    batch_info: PackedBatchInfo,
    alibi: Alibi | None,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    parts = (tensor.split(batch_info.lengths, dim=2) for tensor in tensors)
    alibis = alibi.split(batch_info.lengths) if alibi else [None] * len(batch_info.lengths)
    outputs = []
    for q, k, v, own, seed in zip(*parts, alibis, batch_info.seeds, strict=True):
        if dropout:
            seed_device(q.device, seed, "attention", getattr(module, "layer_idx", 0))
        output = own.attend(q, k, v, None, dropout, scale) if own else _attend_row(q, k, v, window, dropout, scale)
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _attend_all(tensors: list[Tensor], batch_info: PackedBatchInfo, window: int | None, scale: float | None) -> Tensor:
    q, k, v = (tensor[0].transpose(0, 1) for tensor in tensors)  # [tokens, heads, width]
    if batch_info.bounds is None:
        batch_info.bounds = to_device(torch.tensor([0, *accumulate(batch_info.lengths)], dtype=torch.int32), q.device)
    rows = (batch_info.bounds, batch_info.bounds, max(batch_info.lengths), max(batch_info.lengths))
    reach = (-1 if window is None else window - 1, 0)
    options: dict[str, Any] = {"scale": scale, "window_size": reach}
    if _VARLEN_TAKES_GROUPS:
        options["enable_gqa"] = k.shape[1] != q.shape[1]
    else:
        k, v = _ungrouped(k, q), _ungrouped(v, q)
    return cast(Tensor, varlen_attn(q, k, v, *rows, **options))


def why_no_flash(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere GPU, or a newer one"
    return "it needs a model.dtype of 16 bits" if dtype == torch.float32 else None


def _attend_row(q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float, scale: float | None) -> Tensor:
    mask, length = None, q.shape[2]
    if window is not None and length > window:
        mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_().triu_(1 - window)
    grouped = k.shape[1] != q.shape[1]
    if grouped and q.is_cuda and (mask is not None or why_no_flash(q.device, q.dtype)):
        # Of CUDA's fused kernels only the flash one takes grouped heads. SDPA would fall back to the quadratic one.
        k, v, grouped = _ungrouped(k, q), _ungrouped(v, q), False
    return scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=grouped)


def _ungrouped(tensor: Tensor, query: Tensor) -> Tensor:
    """Give each of the query's heads a copy of the keys or values that it shares."""
    return tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


def _window(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> int | None:
    """Return a layer's sliding window in place of its mask. `_attend` needs no more, and not every model passes it."""
    if use_vmap:
        raise NotImplementedError("it has an attention mask of its own")
    return local_size


@uncompiled
def _attend_padded(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    batch_info: PackedBatchInfo,
    **options: Any,
) -> tuple[Tensor, None]:
    """Call the stock attention, one row at a time if it draws dropout."""
    stock = AttentionInterface()["sdpa"]
    if not options.get("dropout"):
        return stock(module, query, key, value, mask, **options)[0], None
    outputs = []
    for row, (length, seed) in enumerate(zip(batch_info.lengths, batch_info.seeds, strict=True)):
        seed_device(query.device, seed, batch_info.names[module])
        own = (tensor[row, None, :, :length] for tensor in (query, key, value))
        own_mask = None if mask is None else mask.expand(len(query), -1, -1, -1)[row, None, :, :length, :length]
        outputs.append(stock(module, *own, own_mask, **options)[0][0])
    return nn.utils.rnn.pad_sequence(outputs, batch_first=True), None


AttentionInterface.register(PADDED_ATTENTION, _attend_padded)
AttentionMaskInterface.register(PADDED_ATTENTION, AttentionMaskInterface()["sdpa"])
AttentionInterface.register(PACKED_ATTENTION, _attend)
AttentionMaskInterface.register(PACKED_ATTENTION, _window)
