"""The `kubetune` command, with one step under torch.profiler. It writes that step's top kernels as JSON.

python -m benchmarks.profiled STEP OUTPUT.json run job.yaml
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from kubetune.main import main
from kubetune_api.records import StepRecord
from kubetune_trainer.data.rows import Rows
from kubetune_trainer.training.trainer import Trainer

TOP = 20


def profile_step(chosen: int, output: Path) -> None:
    train_step = Trainer.train_step

    def profiled(trainer: Trainer, step: int, rows: Rows, *others: Any) -> StepRecord:
        if step != chosen:
            return train_step(trainer, step, rows, *others)
        has_kernels = trainer.world.device.type == "cuda" and torch.version.cuda is not None  # not when simulated
        with profile(activities=[ProfilerActivity.CUDA if has_kernels else ProfilerActivity.CPU]) as profiler:
            record = train_step(trainer, step, rows, *others)
        seconds = defaultdict(list)
        for event in profiler.events():
            if not has_kernels:
                seconds[event.name].append(event.self_cpu_time_total / 1e6)
            elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
                seconds[event.name].append(event.time_range.elapsed_us() / 1e6)
        output.write_text(json.dumps({"tokens": record.tokens, "seconds": record.seconds} | summary(seconds)))
        return record

    Trainer.train_step = profiled


def summary(seconds: dict[str, list[float]]) -> dict[str, Any]:
    if not seconds:
        raise RuntimeError("the profiler saw no kernel: CUPTI is missing, or this user may not use it")
    kernels = [{"name": name, "launches": len(own), "seconds": sum(own)} for name, own in seconds.items()]
    return {
        "launches": sum(kernel["launches"] for kernel in kernels),
        "kernel_seconds": sum(kernel["seconds"] for kernel in kernels),
        "top": sorted(kernels, key=lambda kernel: -kernel["seconds"])[:TOP],
    }


if __name__ == "__main__":
    profile_step(int(sys.argv[1]), Path(sys.argv[2]))
    main(sys.argv[3:], prog_name="kubetune")
