"""Like the faults, these go into a `Command`. They watch or scale down how it uses the hardware."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kubetune_trainer.model.weights import shards
from kubetune_trainer.training.checkpointer import AsyncCheckpointer
from kubetune_trainer.training.trainer import Trainer


class _NoReading(TorchDispatchMode):
    """Refuses the operations whose result, or whose result's shape, the host would have to wait for."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        by_number = operation is torch.ops.aten.index.Tensor and all(i.dtype == torch.int64 for i in arguments[1])
        assert by_number or not tags, f"{operation} waits for the device"
        return operation(*arguments, **(options or {}))


def forbid_waiting():
    """In the forward and backward passes of every step but the first."""
    train_step = Trainer.train_step

    def watched(trainer, step, rows, should_stop):
        if step < 2:
            return train_step(trainer, step, rows, should_stop)
        strategy = trainer.strategy
        with ExitStack() as forbidden:
            if trainer.world.device.type == "cpu":
                forbidden.enter_context(_NoReading())
            else:
                torch.cuda.set_sync_debug_mode("error")
                forbidden.callback(torch.cuda.set_sync_debug_mode, "default")

            def allow_waiting():
                forbidden.close()
                type(strategy).all_reduce_gradients(strategy)

            strategy.all_reduce_gradients = allow_waiting
            return train_step(trainer, step, rows, should_stop)

    Trainer.train_step = watched


@dataclass
class CompileOnce:
    """Notes each graph on a line of `journal`, and fails if one is compiled after the first step."""

    journal: Path
    backend: str

    def __call__(self):
        compile_, train_step = torch.compile, Trainer.train_step

        def noting(graph, inputs):
            with self.journal.open("a") as file:
                print(*(node.name for node in graph.graph.nodes), file=file)
            return torch._dynamo.lookup_backend(self.backend)(graph, inputs)

        def watched(trainer, step, rows, should_stop):
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                return train_step(trainer, step, rows, should_stop)

        torch.compile = lambda function, **options: compile_(function, backend=noting, **options)
        Trainer.train_step = watched


@dataclass
class SlowCheckpoint:
    """Acts before anything of a step's checkpoint is written."""

    step: int
    action: object

    def __call__(self):
        write = AsyncCheckpointer._write

        def watched(checkpointer, files, step, *arguments):
            if step == self.step:
                self.action()
            return write(checkpointer, files, step, *arguments)

        AsyncCheckpointer._write = watched


@dataclass
class SmallShards:
    size: int

    def __call__(self):
        shards.SHARD_BYTES = self.size
