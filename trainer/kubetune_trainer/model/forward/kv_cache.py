"""A KV cache for packed rows: prompts go in with no padding, and each later pass has one token for each row."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kubetune_trainer.data.rows import Integers
from kubetune_trainer.model.forward.prefixes import SharedPrefixes
from kubetune_trainer.runtime.device import to_device


class KVCache:
    """Each layer's keys and values are [rows, heads, columns, width], allocated once. All prompts end in one column."""

    def __init__(self, prompt_lengths: Sequence[int], new_tokens: int, device: torch.device) -> None:
        self._lengths, self._device = np.array(prompt_lengths), device
        self._filled = max(prompt_lengths)
        self._columns = self._filled + new_tokens
        self._layers: list[list[Tensor]] = []
        self._calls = 0
        self._places: tuple[Tensor, ...] = ()
        self._bias = torch.empty(0)

    @property
    def is_decoding(self) -> bool:
        return not self._places

    def expect_prompts(self, holders: Sequence[Sequence[int]]) -> None:
        """Prepare for a pass on packed prompts, given for each the rows that have it."""
        places, start = [], 0
        for rows in holders:
            tokens = np.arange(length := self._lengths[rows[0]])
            places += [(start + tokens, np.full(length, row), self._filled - length + tokens) for row in rows]
            start += length
        self._places, self._calls = tuple(self._tensor(np.concatenate(part)) for part in zip(*places, strict=True)), 0

    def store(self, key: Tensor, value: Tensor, sharing: SharedPrefixes | None) -> None:
        """Keep one layer's [1, heads, tokens, width] keys and values of those prompts."""
        if self._calls == len(self._layers):
            self._layers.append([self._allocate(tensor, value.dtype) for tensor in (key, value)])
        tokens, rows, columns = self._places
        tokens = sharing.sources[tokens] if sharing else tokens
        for kept, new in zip(self._layers[self._calls], (key, value), strict=True):
            kept[rows, :, columns] = new[0].transpose(0, 1)[tokens].to(kept.dtype)
        self._calls += 1

    def expect_tokens(self) -> Integers:
        """Prepare for a pass on each row's next token. Returns the tokens' positions."""
        positions, self._lengths, self._filled = self._lengths, self._lengths + 1, self._filled + 1
        is_padding = np.arange(self._filled) < (self._filled - self._lengths)[:, None]
        bias = torch.from_numpy(np.where(is_padding, -np.inf, 0)).to(self._layers[0][0].dtype)
        self._places, self._calls, self._bias = (), 0, to_device(bias[:, None, None], self._device)
        return positions

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None) -> Tensor:
        """Attend from those tokens, as [1, heads, rows, width] tensors. Returns [1, rows, heads, width]."""
        rows, seen = len(self._lengths), []
        first = self._filled - min(int(self._lengths.max()), window or self._filled)
        for kept, new in zip(self._layers[self._calls], (key, value), strict=True):
            kept[:rows, :, self._filled - 1] = new[0].transpose(0, 1)
            seen.append(kept[:rows, :, first : self._filled])
        self._calls += 1
        # The heads that share a key head take the place of a sequence of queries, so that no key is copied for them.
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)).to(seen[0].dtype)
        (keys, values), bias = seen, self._bias[..., first:].contiguous()
        with torch.autocast(query.device.type, enabled=False):
            output = scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
        return output.flatten(1, 2)[None]

    def keep(self, rows: Integers) -> None:
        """Keep only these rows, in this order. Those that stay in their place are not copied."""
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        if len(moved):
            targets, sources = self._tensor(moved), self._tensor(rows[moved])
            for layer in self._layers:
                for kept in layer:
                    kept[targets, :, : self._filled] = kept[sources, :, : self._filled]
        self._lengths = self._lengths[rows]

    def _allocate(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        kept = like.new_empty(len(self._lengths), like.shape[1], self._columns, like.shape[3], dtype=dtype)
        kept[:, :, : self._filled - self._lengths.min()] = 0  # A mask does not hide a NaN.
        return kept

    def _tensor(self, values: Integers) -> Tensor:
        return to_device(torch.from_numpy(values), self._device)
