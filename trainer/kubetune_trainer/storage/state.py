"""What a checkpoint holds. Rows, learning rate and random draws follow from the step, so they are not in it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from kubetune_api.errors import DivergedError
from kubetune_trainer.optimizer import Optimizer
from kubetune_trainer.storage.rundir import METRICS
from kubetune_trainer.telemetry.history import History

WEIGHTS, OPTIMIZER = "weights.safetensors", "optimizer.safetensors"


@dataclass(frozen=True)
class State:
    weights: dict[str, nn.Parameter]
    """Only those that train."""
    optimizer: Optimizer
    history: History

    def save(self, folder: Path) -> None:
        files: dict[str, Mapping[str, Tensor]] = {WEIGHTS: self.weights, OPTIMIZER: self.optimizer.tensors()}
        for name, tensors in files.items():
            if spoiled := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
                raise DivergedError(
                    f"training diverged by step {self.history.step}: {spoiled[0]} is no longer finite. "
                    "Lower training.learningRate"
                )
            save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, folder / name)
        (folder / METRICS).write_text(self.history.text())

    def load(self, folder: Path) -> None:
        load_weights(self.weights, folder)
        self.optimizer.load(load_file(folder / OPTIMIZER))
        self.history.load((folder / METRICS).read_text())


@torch.no_grad()
def load_weights(weights: dict[str, nn.Parameter], folder: Path) -> None:
    saved = load_file(folder / WEIGHTS)
    for name, parameter in weights.items():
        parameter.data = parameter.data.float()
        parameter.copy_(saved[name])
