"""FSDP2: each rank holds a shard of every matrix of the model, and a block is all-gathered only while it computes.

The adapter's own tensors and the model's vectors are small. They stay replicated, and their gradients are all-reduced
once a step as under DDP. So no adapter needs to know of sharding, and a frozen block only ever all-gathers.
A quantised matrix is sharded and gathered as its packed bytes.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from kubetune_trainer.model.weights.placement import Placement
from kubetune_trainer.parallel.ddp import DataParallel
from kubetune_trainer.parallel.strategy import ParallelSetup
from kubetune_trainer.runtime.world import World

T = TypeVar("T")


def shard(
    root: nn.Module, blocks: list[nn.Module], placement: Placement, world: World, shards: int, whole: set[Tensor]
) -> None:
    """Move a model to its devices and shard it, a block at a time. Each rank keeps all of the tensors in `whole`."""
    world.ensure_group()
    copies = world.size // shards
    axes = {"copy": copies, "shard": shards} if copies > 1 else {"shard": shards}
    mesh = init_device_mesh(world.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    precision = MixedPrecisionPolicy(placement.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    kept = {
        weight for weight in root.parameters() if weight.ndim < 2 or weight in whole or weight in placement.keep_in_fp32
    }
    for unit in (*blocks, root):
        moved = placement.move(unit)
        sharded = fully_shard(unit, mesh=mesh, mp_policy=precision, ignored_params=kept)
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
        for weight in set(moved) - kept:
            weight.data = weight.new_empty(0)  # A slice has taken its place.


class FullySharded(DataParallel):
    in_lockstep = True
    _root: Any

    def _distribute(self, setup: ParallelSetup) -> dict[str, Tensor]:
        fully_trained = self.adapter.fully_trained
        paths = {weight: path for path, weight in setup.model.named_parameters()}
        homes = {name: paths[weight] for name, weight in fully_trained.items()}
        added = {tensor for name, tensor in self.adapter.tensors().items() if name not in fully_trained}
        shard(self._root, setup.blocks, setup.placement, self.world, setup.shards, added)
        fully_trained |= {name: setup.model.get_parameter(path) for name, path in homes.items()}

        tensors = self.adapter.tensors()
        self._distributed = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
        for name, split in self._distributed.items():
            self._starts[name] = self._first_row(split) * split.shape[1:].numel()
            tensors[name] = nn.Parameter(split.to_local().detach(), split.requires_grad)
        return tensors

    def forward(self, function: Callable[..., T], *arguments: Any) -> T:
        if torch.is_grad_enabled():
            self._root.set_requires_all_reduce(self._micro_batches_left == 1)  # Replicas all-reduce once a step.
            return super().forward(function, *arguments)
        result = super().forward(function, *arguments)
        self._root.reshard()  # No backward pass will, and the whole weights would go stale.
        return result

    def zero_grad(self, micro_batches: int) -> None:
        super().zero_grad(micro_batches)
        for name, weight in self._distributed.items():
            weight.grad = self._tensors[name].grad = None

    def all_reduce_gradients(self) -> None:
        for name, weight in self._distributed.items():
            if weight.requires_grad:
                gradient: Any = torch.zeros_like(weight) if weight.grad is None else weight.grad
                self._tensors[name].grad = gradient.to_local()
        super().all_reduce_gradients()

    @torch.no_grad()
    def assign(self, weight: Tensor, value: Tensor) -> None:
        if isinstance(weight, DTensor):
            weight, value = weight.to_local(), value[self._first_row(weight) :]
        weight.copy_(value[: len(weight)])

    def _first_row(self, weight: Tensor) -> int:
        return min(len(weight), math.ceil(len(weight) / self._shards) * (self.world.rank % self._shards))
