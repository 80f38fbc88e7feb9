"""Foresees what a job will need, from its model built with no weights. `plan` shows it, and a run checks it."""

import torch

from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.planning.choice import WorkEstimate, choose, gib
from kubetune_trainer.planning.disk import DiskUse
from kubetune_trainer.planning.host import HostUse
from kubetune_trainer.planning.shape import ModelShape
from kubetune_trainer.runtime.hardware import Hardware

_TOKENS_THAT_KEEP_A_GPU_BUSY = 1500  # With fewer, it waits for the host to launch its kernels.
_FAST_VOLUME = 2**30  # bytes a second, from one node


class Forecast:
    def __init__(self, base: ModelSource, hardware: Hardware, dtype: torch.dtype, work: WorkEstimate) -> None:
        self.hardware, self.work, self._spec = hardware, work, base.manifest.spec
        model = base.on_meta_device()
        params = TrainableParams(model, base, None, torch.device("meta"), dtype)
        self.shape, self.experts_warning = ModelShape.of(base, model, params), params.experts_warning
        self.choice = choose(base.manifest, self.shape, hardware, dtype.itemsize, work)
        self.disk = DiskUse(base, self.shape, work.steps)
        self.host = HostUse(base.manifest, self.shape, hardware, dtype.itemsize, self.choice)

    def small_share_warning(self) -> str | None:
        share, processes = self.work.share(self.hardware), self.hardware.processes
        if self.hardware.kind != "cuda" or share >= _TOKENS_THAT_KEEP_A_GPU_BUSY:
            return None
        return (
            f"A GPU gets about {share:,} tokens of each step, and needs about {_TOKENS_THAT_KEEP_A_GPU_BUSY:,} to be "
            f"kept busy. Raise training.batchSize{', which all GPUs share, or use fewer GPUs' if processes > 1 else ''}"
        )

    def grace_period_warning(self) -> str | None:
        size = self.disk.checkpoint * self.host.checkpoint_share(node=0)
        seconds, grace = size / _FAST_VOLUME, self._spec.cluster.termination_grace_period_seconds
        if seconds <= grace / 2:
            return None
        return (
            f"A node writes {gib(size)} of each checkpoint, which takes {seconds:,.0f} s even at 1 GiB/s. "
            f"A pod has {grace:,} s to finish its step and save: raise cluster.terminationGracePeriodSeconds"
        )
