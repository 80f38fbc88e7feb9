"""Data parallelism: every process holds the whole model, and the gradients are summed once a step.

torch's DistributedDataParallel wrapper regroups its buckets after a process's first step. That changes the order of
additions, so a resumed run would differ from an unbroken one in the last bit. It also needs every process to run a
backward pass, and here a process may have no row. So the gradients are views of one buffer with a fixed layout.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kubetune_trainer.parallel.world import World


class DataParallel:
    def __init__(self, parameters: Sequence[Tensor], world: World) -> None:
        self._parameters, self._world = parameters, world
        sizes = [parameter.numel() for parameter in parameters]
        self._buffer = torch.zeros(sum(sizes) + 1, dtype=torch.float32, device=world.device)
        *gradients, self._loss = self._buffer.split([*sizes, 1])  # The loss rides along with the gradients.
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def begin(self) -> None:
        self._buffer.zero_()

    def backward(self, loss: Tensor) -> None:
        if loss.requires_grad:  # It may not, as when only the image encoder trains and the rows have no image.
            loss.backward()
        self._loss += loss.detach()

    def finish(self, max_norm: float) -> tuple[float, float]:
        """Sum over the processes, and clip. Returns the step's loss and the gradient's norm before clipping."""
        self._world.sum_(self._buffer)
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        if max_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, max_norm, norm)
        return self._loss.item(), norm.item()
