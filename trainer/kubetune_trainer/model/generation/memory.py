"""How many rows are generated for at once. It never depends on the memory that is free, so a resume batches alike."""

from typing import Any

import torch

_HOST_BYTES = 2**31


def cache_bytes(device: torch.device, taken: int) -> int:
    """Return the room for a KV cache beside `taken` bytes: half of the rest of a GPU."""
    if device.type != "cuda":
        return _HOST_BYTES
    return int(torch.cuda.get_device_properties(device).total_memory - taken) // 2


def rows_that_fit(config: Any, dtype: torch.dtype, tokens: int, room: int) -> int:
    """Count the rows of this many tokens whose keys and values fit."""
    heads = getattr(config, "num_attention_heads", 1)
    head_width = (
        getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    )
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_width
    return max(1, room // (2 * config.num_hidden_layers * width * dtype.itemsize * tokens))
