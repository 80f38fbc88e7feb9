"""Builds the `Trainer`: the model on its devices, under the strategy and the settings that planning chooses."""

import logging

import torch

from kubetune_trainer.adapters.cache import AdapterCache
from kubetune_trainer.adapters.joined import join_siblings
from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.model.forward.blocks import blocks_of, compile_block, feed_forward_of
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.forward.fusion import fuse
from kubetune_trainer.model.forward.runner import ModelRunner
from kubetune_trainer.model.generation.sampler import Sampler
from kubetune_trainer.model.kernels.selection import Kernels, select_kernels
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.parallel.ddp import DataParallel
from kubetune_trainer.parallel.strategy import ParallelSetup, Strategy
from kubetune_trainer.parallel.zero import Zero
from kubetune_trainer.planning.choice import RuntimeChoice, WorkEstimate, choose, gib
from kubetune_trainer.planning.shape import ModelShape
from kubetune_trainer.runtime.hardware import Hardware
from kubetune_trainer.runtime.world import World
from kubetune_trainer.storage.micro_batch_limit import MicroBatchLimit
from kubetune_trainer.tasks import TASKS
from kubetune_trainer.training.frozen import load_frozen
from kubetune_trainer.training.loss_scale import LossScale
from kubetune_trainer.training.micro_batches import MicroBatcher
from kubetune_trainer.training.relora import BaseWeights
from kubetune_trainer.training.schedule import Schedule
from kubetune_trainer.training.summary import log_plan
from kubetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)


def build_trainer(
    base: ModelSource,
    base_weights: BaseWeights,
    world: World,
    hardware: Hardware,
    dtype: torch.dtype,
    work: WorkEstimate,
) -> tuple[Trainer, ModelShape]:
    spec, (model, adapter) = base.manifest.spec, base_weights.load()
    log_plan(base, model, adapter, work.steps)
    shape, blocks = ModelShape.of(base, model, adapter), blocks_of(base.body(model))
    choice = world.broadcast_from_rank0(
        lambda: choose(base.manifest, shape, hardware, dtype.itemsize, work), RuntimeChoice
    )
    log.info("Strategy: %s", choice)
    if not choice.fits:
        log.warning("Each device needs about %s. %s", gib(sum(choice.memory.values())), choice.advice)
    recomputed = {"nothing": [], "feed-forward": list(map(feed_forward_of, blocks)), "blocks": blocks}[choice.recompute]

    adapter.start()
    setup = ParallelSetup(
        base.manifest, world, model, blocks, adapter, adapter.install(work.steps), choice.sharding.shards
    )
    strategy = _strategy_named(choice.sharding.strategy)(setup)
    with torch.no_grad():  # Building the runner probes the model, so its weights must be gathered.
        runner = strategy.forward(base.runner, model, dtype)
    runner.in_lockstep = strategy.in_lockstep
    if not base.inputs.reaches_experts:
        runner.routing.coefficient = 0
    log.info("Attention: %s", runner.attention)
    kernels = select_kernels(spec.runtime.kernels, runner.device, runner.dtype)
    log.info("Kernels: %s", _use_kernels(spec.runtime.kernels, kernels, runner, adapter, choice.compiles))
    # A block's compiled code stops short of a part that is recomputed, so that part is compiled by itself.
    if choice.compiles:
        for module in dict.fromkeys([*blocks, *recomputed]):
            compile_block(module)
    runner.checkpoint_activations(recomputed)

    objective, runners = TASKS[spec.task].objective(base), [runner]
    if source := TASKS[spec.task].frozen(base):
        objective.frozen = load_frozen(source, world, dtype, choice, kernels, work.steps)
        runners.append(objective.frozen.runner)

    # Rows that take a pass each must come one at a time, or the ranks' collectives would not match.
    one_by_one = any(each.in_lockstep and each.may_run_rows_singly for each in runners)
    padded = any(each.padded for each in runners)
    planned = 1 if one_by_one else choice.micro_batch_tokens
    limit = MicroBatchLimit(base_weights.directory, f"{choice} {hardware}")
    if (tokens := world.broadcast_from_rank0(lambda: limit.applied_to(planned), int)) < planned:
        log.info("An earlier attempt ran out of device memory, so micro-batches have %d tokens", tokens)
    sampler, taken = None, sum(choice.memory.values()) - choice.memory["activations"]
    if isinstance(runner, DecoderRunner):
        sampler = Sampler(runner, world, base.longest_input, tokens, strategy.forward, taken)
    trainer = Trainer(
        batch_size=spec.training.batch_size,
        world=world,
        runner=runner,
        objective=objective,
        strategy=strategy,
        schedule=Schedule(spec, work.steps),
        adapter_cache=AdapterCache(blocks),
        scale=LossScale(dtype),
        batcher=MicroBatcher(world, spec.training.seed, padded, tokens, strategy.in_lockstep, limit, one_by_one),
        sampler=sampler,
    )
    return trainer, shape


def _use_kernels(wanted: str, kernels: Kernels, runner: ModelRunner, adapter: TrainableParams, compiles: bool) -> str:
    """Fuse what the compiler will not. Returns a description for the log."""
    runner.use_loss_kernel(kernels.cross_entropy_)
    if compiles or wanted == "stock":
        return f"{'compiled blocks' if compiles else 'stock blocks'}, and {kernels.name}'s loss"
    join_siblings(runner.model, adapter.siblings())
    return f"{kernels.name}'s {', '.join([*fuse(runner.model, runner.device, kernels), 'loss'])}"


def _strategy_named(name: str) -> type[Strategy]:
    if name == "fsdp":
        from kubetune_trainer.parallel.fsdp import FullySharded  # It takes a second to import.

        return FullySharded
    return Zero if name == "deepspeed" else DataParallel
