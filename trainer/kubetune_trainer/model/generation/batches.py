"""The rows that are being generated for, with their KV cache. Rows with one prompt have it computed once."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from kubetune_trainer.data.rows import Integers, Row
from kubetune_trainer.data.sampling.batching import micro_batches
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.forward.kv_cache import KVCache
from kubetune_trainer.model.positions.rope_scaling import rescaling_length


class Batch(Protocol):
    """`start` and `append` return the head's input for each row's next token."""

    def start(self, before_pass: Callable[[], object]) -> Tensor: ...

    def append(self, tokens: Integers) -> Tensor: ...

    def keep(self, rows: Integers) -> None:
        """Drop all other rows."""


def holders_of(prompts: Sequence[Row]) -> list[list[int]]:
    """List the rows that have each distinct prompt."""
    holders: dict[int, list[int]] = {}
    for row, prompt in enumerate(prompts):
        holders.setdefault(prompt.key, []).append(row)
    return list(holders.values())


class PackedBatch:
    """Runs as training does: with no padding, with fused layers, and with a common start of the prompts shared too."""

    def __init__(self, runner: DecoderRunner, prompts: Sequence[Row], new_tokens: int, pass_tokens: int) -> None:
        self._runner, self._prompts, self._pass_tokens = runner, prompts, pass_tokens
        self._cache = KVCache([len(prompt.input_ids) for prompt in prompts], new_tokens, runner.device)

    def start(self, before_pass: Callable[[], object]) -> Tensor:
        holders, states = holders_of(self._prompts), dict[int, Tensor]()
        prompts = [self._prompts[rows[0]] for rows in holders]
        lengths = [len(prompt.input_ids) for prompt in prompts]
        for part in micro_batches(range(len(prompts)), lengths, self._pass_tokens, padded=False):
            before_pass()
            self._cache.expect_prompts([holders[at] for at in part])
            hidden = self._runner.prefill([prompts[at] for at in part], self._cache)
            last = hidden[self._runner.tensor(np.cumsum([lengths[at] for at in part]) - 1)]
            states |= {row: state for at, state in zip(part, last, strict=True) for row in holders[at]}
        return torch.stack([states[row] for row in range(len(states))])

    def append(self, tokens: Integers) -> Tensor:
        return self._runner.decode(tokens, self._cache.expect_tokens(), self._cache)

    def keep(self, rows: Integers) -> None:
        self._cache.keep(rows)


class PaddedBatch:
    """Runs on transformers' own attention and cache, with the prompts padded on the left."""

    def __init__(self, runner: DecoderRunner, prompts: Sequence[Row]) -> None:
        self._runner, holders = runner, holders_of(prompts)
        self._prompts = [prompts[rows[0]] for rows in holders]
        self._owners = np.empty(len(prompts), dtype=np.int64)
        for at, rows in enumerate(holders):
            self._owners[rows] = at
        lengths = np.array([len(prompt.input_ids) for prompt in self._prompts])
        self._real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
        self._ids = np.zeros(self._real.shape, dtype=np.int64)
        self._ids[self._real] = np.concatenate([prompt.input_ids for prompt in self._prompts])
        self._takes = signature(runner.model.forward).parameters
        self._cache_name = "cache" if "cache" in self._takes else "past_key_values"
        self._cache: Any = None

    def start(self, before_pass: Callable[[], object]) -> Tensor:
        before_pass()
        first = self._prompts[0]  # One with images has a batch to itself.
        hidden = self._pass(self._runner.image_inputs(first) if len(self._prompts) == 1 else {})
        if len(self._owners) > len(self._prompts):
            self.keep(self._owners)
        return hidden[self._runner.tensor(self._owners)]

    def append(self, tokens: Integers) -> Tensor:
        if self._ids.shape[1] == rescaling_length(self._runner.model.config.get_text_config()):
            self._cache = None
        self._ids, self._real = np.c_[self._ids, tokens], np.c_[self._real, np.ones(len(tokens), dtype=bool)]
        return self._pass({})

    def keep(self, rows: Integers) -> None:
        self._ids, self._real = self._ids[rows], self._real[rows]
        if self._cache is not None:
            self._cache.reorder_cache(self._runner.tensor(rows))

    def _pass(self, extras: dict[str, Any]) -> Tensor:
        new = slice(None) if self._cache is None else slice(-1, None)
        inputs = {"input_ids": self._ids[:, new]}
        if not self._real.all():  # Otherwise the model finds the positions itself, as it must for images.
            inputs["attention_mask"] = self._real.astype(np.int64)
            if "position_ids" in self._takes:
                inputs["position_ids"] = (self._real.cumsum(1) - 1).clip(0)[:, new]
        tensors = {name: self._runner.tensor(np.ascontiguousarray(value)) for name, value in inputs.items()}
        cache = {} if self._cache is None else {self._cache_name: self._cache}
        hidden, output = self._runner.call(**tensors, **extras, **cache, use_cache=True)
        # A model that keeps no cache is given the whole rows each time.
        self._cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        return hidden[:, -1]
