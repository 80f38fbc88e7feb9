"""Loads a task's frozen model. It is read from its own files at every start, so no checkpoint or merge touches it."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kubetune_trainer.adapters.frozen import frozen_dtype, frozen_params
from kubetune_trainer.adapters.joined import join_siblings
from kubetune_trainer.model.forward.blocks import blocks_of, compile_block
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.forward.frozen import FrozenModel
from kubetune_trainer.model.forward.fusion import fuse
from kubetune_trainer.model.kernels.selection import Kernels
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.weights.placement import Placement
from kubetune_trainer.parallel.strategy import ForwardPass
from kubetune_trainer.planning.choice import RuntimeChoice
from kubetune_trainer.runtime.world import World, peer_errors

log = logging.getLogger(__name__)


def load_frozen(
    source: ModelSource, world: World, dtype: torch.dtype, choice: RuntimeChoice, kernels: Kernels, steps: int
) -> FrozenModel:
    """Load a teacher, or the job's own starting model, for a run of so many steps that trains in `dtype`.

    Where the strategy shards weights, FSDP shards these. That holds under ZeRO too, whose engine is for training.
    """
    spec, dtype, model = source.manifest.spec, frozen_dtype(source, dtype), source.load()
    params, blocks = frozen_params(model, source, world.device, dtype), blocks_of(source.body(model))
    params.start()
    placement, root = params.install(steps), ForwardPass(model)
    if is_sharded := choice.sharding.stage == 3:
        with_weights = _shard(root, blocks, placement, world, choice.sharding.shards, {*params.tensors().values()})
    else:
        placement.move(model)
        with_weights = root

    built = []
    with peer_errors():  # Building the runner probes the model.
        with_weights(lambda: built.append(source.runner(model, dtype)))
    (runner,) = built
    assert isinstance(runner, DecoderRunner)
    runner.in_lockstep = is_sharded
    runner.set_training(False)
    runner.use_loss_kernel(kernels.cross_entropy_)
    if choice.compiles:
        for block in blocks:
            compile_block(block)
    elif spec.runtime.kernels != "stock":
        join_siblings(model, params.siblings())
        fuse(model, world.device, kernels)
    held = spec.model.quantization if params.quantized else str(dtype).removeprefix("torch.")
    log.info("Frozen: %s in %s%s", spec.model.name, held, f", sharded over {choice.sharding.shards}" * is_sharded)
    return FrozenModel(runner, with_weights)


def _shard(
    root: Any, blocks: list[nn.Module], placement: Placement, world: World, shards: int, whole: set[Tensor]
) -> Callable[[Callable[[], None]], None]:
    from kubetune_trainer.parallel.fsdp import shard  # It takes a second to import.

    shard(root, blocks, placement, world, shards, whole)

    def with_weights(work: Callable[[], None]) -> None:
        root(work)
        root.reshard()

    return with_weights
