"""`kubetune plan`: estimates a job's steps, memory and disk. No weight is loaded."""

from dataclasses import dataclass

import torch

from kubetune_api.manifest import Manifest
from kubetune_trainer.planning.choice import gib, itemised
from kubetune_trainer.planning.forecast import Forecast
from kubetune_trainer.planning.work import estimate_work
from kubetune_trainer.runtime.hardware import Hardware, dtype_for
from kubetune_trainer.runtime.world import World
from kubetune_trainer.tasks import TASKS
from kubetune_trainer.training.preparation import read_job, with_labels


@dataclass(frozen=True)
class Target:
    processes: int | None = None
    gpu_memory: int | None = None
    """Plan for the manifest's cluster section, with GPUs of this many bytes, and not for this machine."""


class Plan:
    def __init__(self, manifest: Manifest, target: Target) -> None:
        spec = manifest.spec
        base, _, splits = with_labels(read_job(manifest), World.alone())
        hardware, dtype = _hardware(manifest, target)
        work = estimate_work(spec, splits.train, base.max_length * TASKS[spec.task].sides)
        self._forecast = forecast = Forecast(base, hardware, getattr(torch, dtype), work)
        warnings = [forecast.small_share_warning(), forecast.grace_period_warning() if target.gpu_memory else None]
        self._unpacking = base.unpacking_notice
        self._warnings = list(filter(None, [forecast.experts_warning, *warnings]))

    def to_dict(self) -> dict[str, object]:
        forecast = self._forecast
        choice, shape, disk, host = forecast.choice, forecast.shape, forecast.disk.most(), forecast.host.likely(node=0)
        return {
            "steps": forecast.work.steps,
            "parameters": shape.weights,
            "trainableParameters": shape.trained,
            "flops": dict(zip(("perToken", "perSupervisedToken"), shape.flops, strict=True)),
            "strategy": choice.sharding.strategy,
            "shards": choice.sharding.shards,
            "recompute": choice.recompute,
            "microBatchTokens": choice.micro_batch_tokens,
            "fits": choice.fits,
            "memory": choice.memory | {"total": sum(choice.memory.values())},
            "hostMemory": host | {"total": sum(host.values())},
            "disk": disk | {"total": sum(disk.values())},
            "warnings": self._warnings,
        }

    def __str__(self) -> str:
        forecast = self._forecast
        hardware, choice, shape = forecast.hardware, forecast.choice, forecast.shape
        devices = f"{hardware.processes} x {hardware.kind}, {hardware.per_node} to a node, {gib(hardware.memory)} each"
        lines = {
            "Steps": f"{forecast.work.steps:,}, of about {forecast.work.tokens_per_step:,} tokens",
            "Trainable": f"{shape.trained:,} parameters, on a model of {shape.weights:,}",
            **({"Base": self._unpacking} if self._unpacking else {}),
            "Devices": devices,
            "Strategy": str(choice),
            "Memory": itemised(choice.memory) + ("" if choice.fits else f". {choice.advice}"),
            **({} if hardware.kind == "cpu" else {"Host": f"{itemised(forecast.host.likely(node=0))} on a node"}),
            "Disk": itemised(forecast.disk.most()),
        }
        named = [*lines.items(), *(("Warning", warning) for warning in self._warnings)]
        return "\n".join(f"{name + ':':11}{text}" for name, text in named)


def _hardware(manifest: Manifest, target: Target) -> tuple[Hardware, str]:
    """Return the hardware to plan for, and what model.dtype comes to there."""
    if target.gpu_memory:
        cluster = manifest.spec.cluster
        per_node = target.processes or cluster.processes
        dtype = "bfloat16" if manifest.spec.model.dtype == "auto" else manifest.spec.model.dtype
        return Hardware("cuda", target.gpu_memory, cluster.nodes * per_node, per_node), dtype
    device, processes = torch.device("cuda" if torch.cuda.is_available() else "cpu"), target.processes or 1
    return Hardware.here(device, processes, processes), dtype_for(manifest.spec, device)
