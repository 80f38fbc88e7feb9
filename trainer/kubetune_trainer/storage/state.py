"""What a checkpoint holds. Rows, learning rate and random draws follow from the step, so they are not in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file, save_file

from kubetune_trainer.adapters import Adapter
from kubetune_trainer.model.tensors import require_finite
from kubetune_trainer.optimizer import Optimizer
from kubetune_trainer.storage.rundir import METRICS
from kubetune_trainer.telemetry.history import History

WEIGHTS, OPTIMIZER = "weights.safetensors", "optimizer.safetensors"


class Part(Protocol):
    """Something with files of its own in a checkpoint."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class State:
    adapter: Adapter
    optimizer: Optimizer
    history: History
    parts: Sequence[Part]

    def save(self, folder: Path) -> None:
        for name, tensors in {WEIGHTS: self.adapter.tensors(), OPTIMIZER: self.optimizer.tensors()}.items():
            require_finite(tensors, self.history.step)
            save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, folder / name)
        (folder / METRICS).write_text(self.history.text(), encoding="utf-8")
        for part in self.parts:
            part.save(folder)

    def load(self, folder: Path) -> None:
        load_weights(self.adapter, folder)
        self.optimizer.load(load_file(folder / OPTIMIZER))
        self.history.load((folder / METRICS).read_text(encoding="utf-8"))
        for part in self.parts:
            part.load(folder)


@torch.no_grad()
def load_weights(adapter: Adapter, folder: Path) -> None:
    saved = load_file(folder / WEIGHTS)
    for name, tensor in adapter.tensors().items():
        tensor.data = tensor.data.float()
        tensor.copy_(saved[name])
