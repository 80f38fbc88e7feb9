"""The settings that follow from the device."""

import resource
import sys
import time
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch

from kubetune_trainer.model.quantization import QuantizedLinear

_CPU_MICRO_BATCH_TOKENS = 1024  # Larger ones are no faster.
_MAX_MICRO_BATCH_TOKENS = 16384


def native_dtype(device: torch.device) -> Literal["float32", "bfloat16"]:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def micro_batch_tokens(model: Any, dtype: torch.dtype) -> int:
    """What should fit. It goes by the device's total memory, not its free memory, so that a resume chooses the same."""
    if model.device.type == "cpu":
        return _CPU_MICRO_BATCH_TOKENS
    # A trained weight brings a gradient, two moments and a copy in the arithmetic's type.
    fixed = sum(parameter.nbytes * (5 if parameter.requires_grad else 1) for parameter in model.parameters())
    fixed += quantized_weights(model)  # at most a byte each
    room = 0.8 * torch.cuda.get_device_properties(model.device).total_memory - fixed - 2**32  # less the head's chunk
    config = model.config.get_text_config()
    inner = np.max(getattr(config, "intermediate_size", None) or 4 * config.hidden_size)  # It may differ by layer.
    per_token = config.num_hidden_layers * (20 * config.hidden_size + 5 * inner) * dtype.itemsize
    return int(min(max(room / per_token, 1), _MAX_MICRO_BATCH_TOKENS))


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def matmul_flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """The best of a few large matrix products: the limit against which utilisation is reported."""
    size = 4096 if device.type == "cuda" else 512
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def flops_per_token(model: Any) -> tuple[int, int]:
    """The matrix products of a forward and backward pass: for every token, and more for a supervised one."""

    def flops(weights: Iterable[torch.Tensor]) -> int:
        return sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in weights)

    head = model.get_output_embeddings() or torch.nn.Identity()
    tables = [head, *(module for module in model.modules() if isinstance(module, torch.nn.Embedding))]
    looked_up = {id(weight) for table in tables for weight in table.parameters()}
    layers = flops(weight for weight in model.parameters() if id(weight) not in looked_up)
    return layers + 4 * quantized_weights(model), flops(head.parameters())


def quantized_weights(model: Any) -> int:
    return sum(
        module.in_features * module.out_features for module in model.modules() if isinstance(module, QuantizedLinear)
    )
