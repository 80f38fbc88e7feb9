"""Saves a model one shard at a time, so that no more than one is ever in memory."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from kubetune_trainer.model.weights.deferred import plain
from kubetune_trainer.runtime.heartbeat import tick
from kubetune_trainer.runtime.paging import release

SHARD_BYTES = 10**9

WeightTransform = Callable[[str, Tensor], Tensor]
"""Maps a weight's name and its stored value to the value to write, in the dtype to write."""

LeftOver = Callable[[set[str]], Iterable[tuple[str, Tensor]]]
"""Given the names under which the model was written, further tensors to write as they are."""


@torch.no_grad()
def save_in_shards(
    folder: Path, model: Any, transform: WeightTransform, dtype: torch.dtype | None, left_over: LeftOver
) -> None:
    """Save a model, consuming its weights. `dtype` is that of most of them, and the one that the config names."""
    names, paths = {weight: name for name, weight in model.named_parameters()}, list[Path]()
    dtype = dtype or model.dtype
    for shard in _split_into_shards(model, dtype):
        weights = [weight for weight in dict.fromkeys(shard.values()) if weight in names]
        for weight in weights:
            stored = weight.data
            weight.data = transform(names[weight], stored).cpu()
            if weight.data_ptr() != stored.data_ptr():
                release(stored)
            tick()
        model.save_pretrained(folder, state_dict={name: t.detach() for name, t in shard.items()}, max_shard_size=2**62)
        for weight in weights:
            release(weight.data)
            weight.data = weight.new_empty(()).expand(weight.shape)
        # Under its last name, the next call would take it for a leftover and remove it.
        paths.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"{len(paths)}.shard"))
    _append(paths, left_over({name for path in paths for name in _names_in(path)}))
    if len(paths) == 1:
        paths[0].rename(folder / SAFE_WEIGHTS_NAME)
    else:
        _write_index(folder, paths)
    _save_type(folder, model.config, dtype)


def _append(paths: list[Path], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Add tensors to the last shard while it has room, and then to new ones."""
    batches, room = [dict[str, Tensor]()], SHARD_BYTES - paths[-1].stat().st_size
    for name, tensor in tensors:
        if tensor.nbytes > room:
            batches.append({})
            room = SHARD_BYTES
        batches[-1][name] = tensor
        room -= tensor.nbytes
    if batches[0]:
        _save(load_file(paths[-1]) | batches[0], tmp_path := paths[-1].with_suffix(".longer"))
        tmp_path.replace(paths[-1])
    for batch in batches[1:]:
        paths.append(paths[0].with_name(f"{len(paths)}.shard"))
        _save(batch, paths[-1])
        for tensor in batch.values():
            release(tensor)
        tick()


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: plain(tensor) for name, tensor in tensors.items()}, path, {"format": "pt"})


def _save_type(folder: Path, config: Any, dtype: torch.dtype) -> None:
    """Write the dtype into the config and its sub-configs. transformers would name that of the first weight."""
    for part in filter(None, [config, *(getattr(config, name, None) for name in config.sub_configs)]):
        part.dtype = dtype
    config.save_pretrained(folder)


def _split_into_shards(model: nn.Module, dtype: torch.dtype) -> list[dict[str, Tensor]]:
    """Group the weights into shards. Tied weights stay together, and so does a block, whose weights may be fused."""
    units: dict[str, dict[str, Tensor]] = {}
    homes: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        block = re.match(r".*?\.\d+\.", name)
        units.setdefault(homes.setdefault(tensor, block[0] if block else name), {})[name] = tensor
    shards, room = [], 0
    for unit in units.values():
        size = sum(tensor.numel() * dtype.itemsize for tensor in set(unit.values()))
        if size > room:
            shards.append(dict[str, Tensor]())
            room = SHARD_BYTES
        shards[-1] |= unit
        room -= size
    return shards


def _names_in(path: Path) -> list[str]:
    with safe_open(path, "pt") as shard:
        return list(shard.keys())


def _write_index(folder: Path, shards: list[Path]) -> None:
    files, size = dict[str, str](), 0
    for number, shard in enumerate(shards, 1):
        path = shard.rename(folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors")
        files |= dict.fromkeys(_names_in(path), path.name)
        size += path.stat().st_size
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
