"""The `kubetune` command, with the bfloat16 products of a processor that has them, on one that does not.

Such a processor multiplies exactly, adds in float32 and rounds once. torch's own substitute is nine times slower.
"""

from collections.abc import Callable
from functools import cache, partial
from runpy import run_module

import torch
from torch import Tensor

widened_once = cache(Tensor.float)


def widened(tensor: Tensor) -> Tensor:
    whole = tensor if tensor._base is None else tensor._base
    if isinstance(whole, torch.nn.Parameter) and not whole.requires_grad:
        return widened_once(whole).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return tensor.float()


def product(compute: Callable[..., Tensor], *tensors: Tensor, **factors: float) -> Tensor:
    return compute(*map(widened, tensors), **factors, out=torch.empty(0)).to(tensors[0].dtype)


def add_product_(onto: Tensor, *tensors: Tensor, **factors: float) -> Tensor:
    return onto.copy_(product(torch.addmm, onto, *tensors, **factors))


if __name__ == "__main__":
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("addmm_", add_product_, "CPU")
    for name in ("mm", "bmm", "addmm"):
        kernels.impl(name, partial(product, getattr(torch, name)), "CPU")
    run_module("kubetune", run_name="__main__")
