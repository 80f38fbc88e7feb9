"""Saves a model one shard at a time, so that no more than one is ever in memory."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from kubetune_trainer.liveness import beat
from kubetune_trainer.model.paging import release

SHARD_BYTES = 10**9

Final = Callable[[str, Tensor], Tensor]
"""Given a weight's name and its stored value, the value to write."""


@torch.no_grad()
def save_in_shards(folder: Path, model: Any, final: Final, dtype: torch.dtype | None) -> None:
    """This uses the model up."""
    names, shards = {weight: name for name, weight in model.named_parameters()}, _deal(model, dtype)
    for number, shard in enumerate(shards, 1):
        weights = [weight for weight in dict.fromkeys(shard.values()) if weight in names]
        for weight in weights:
            stored = weight.data
            weight.data = final(names[weight], stored).to("cpu", dtype if stored.is_floating_point() else None)
            if weight.data_ptr() != stored.data_ptr():
                release(stored)
            beat()
        model.save_pretrained(folder, state_dict={name: t.detach() for name, t in shard.items()}, max_shard_size=2**62)
        for weight in weights:
            release(weight.data)
            weight.data = weight.new_empty(()).expand(weight.shape)
        if len(shards) > 1:  # Under its last name, the next call would take it for a leftover and remove it.
            (folder / SAFE_WEIGHTS_NAME).rename(folder / f"{number}.shard")
    if len(shards) > 1:
        _write_index(folder, len(shards))


def _deal(model: nn.Module, dtype: torch.dtype | None) -> list[dict[str, Tensor]]:
    """Tied weights stay together, and so does a block: the stored form may join its weights, or cut them up."""
    units: dict[str, dict[str, Tensor]] = {}
    homes: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        block = re.match(r".*?\.\d+\.", name)
        units.setdefault(homes.setdefault(tensor, block[0] if block else name), {})[name] = tensor
    shards, room = [], 0
    for unit in units.values():
        size = sum(tensor.numel() * (dtype or tensor.dtype).itemsize for tensor in set(unit.values()))
        if size > room:
            shards.append(dict[str, Tensor]())
            room = SHARD_BYTES
        shards[-1] |= unit
        room -= size
    return shards


def _write_index(folder: Path, count: int) -> None:
    files, size = dict[str, str](), 0
    for number in range(1, count + 1):
        path = (folder / f"{number}.shard").rename(folder / f"model-{number:05d}-of-{count:05d}.safetensors")
        with safe_open(path, "pt") as shard:
            files |= dict.fromkeys(shard.keys(), path.name)
        size += path.stat().st_size
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
