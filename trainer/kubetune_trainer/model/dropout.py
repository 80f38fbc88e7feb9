"""Dropout that belongs to a row: a row draws the same masks in any micro-batch, on any process."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from kubetune_trainer.seeding import derive_seed


@dataclass
class Layout:
    """The rows that lie end to end in the current forward pass."""

    lengths: list[int] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)


def seed_device(device: torch.device, *parts: int | str) -> None:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(derive_seed(*parts))


class RowDropout(nn.Dropout):
    def __init__(self, p: float, name: str, layout: Layout) -> None:
        super().__init__(p)
        self._name, self._layout = name, layout

    def forward(self, input: Tensor) -> Tensor:
        lengths = self._layout.lengths
        if not self.training or input.shape[:-1].numel() != sum(lengths):
            return super().forward(input)
        mask = input.new_empty(sum(lengths), input.shape[-1])
        for part, seed in zip(mask.split(lengths), self._layout.seeds, strict=True):
            seed_device(input.device, seed, self._name)
            part.bernoulli_(1 - self.p)
        return input * mask.view(input.shape) / (1 - self.p)


def use_row_dropout(model: nn.Module, layout: Layout) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Dropout) and 0 < module.p < 1:
            model.set_submodule(name, RowDropout(module.p, name, layout).train(module.training))
