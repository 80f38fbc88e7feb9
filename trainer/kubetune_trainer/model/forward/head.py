"""The language-model head, run on the positions that are asked for."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from kubetune_api.errors import InputError
from kubetune_trainer.model.kernels.cross_entropy import CrossEntropy, LogitTransform, LossKernel, cross_entropy_
from kubetune_trainer.model.kernels.divergence import Divergence, TeacherLogits


class Head:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.layer: nn.Linear = model.get_output_embeddings()
        if not isinstance(self.layer, nn.Linear):
            raise InputError("model.name: this model has no linear language-model head")
        self._dtype, self._transform = dtype, _measure_logit_transform(model, self.layer)
        self.kernel: LossKernel = cross_entropy_

    def logits(self, hidden: Tensor) -> Tensor:
        tensors = (tensor.to(self._dtype) for tensor in self._inputs(hidden))
        return self._transform(linear(*tensors).float())

    def cross_entropy(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the summed cross-entropy."""
        return CrossEntropy(targets, self._transform, self._dtype, smoothing, self.kernel).total(*self._inputs(hidden))

    def token_losses(self, hidden: Tensor, targets: Tensor, temperature: float = 1) -> Tensor:
        """Return the cross-entropy at each position, for an objective that is no plain sum."""
        transform = self._transform.tempered(temperature)
        return CrossEntropy(targets, transform, self._dtype, kernel=self.kernel).each(*self._inputs(hidden))

    def divergence(
        self, hidden: Tensor, teacher: "Head", teacher_hidden: Tensor, temperature: float, reverse: bool
    ) -> Tensor:
        """Return the summed KL(teacher, this head), or with `reverse` KL(this head, teacher).

        Where one head is padded to more rows than the other, those are left out.
        """
        ours, theirs = self._inputs(hidden), [tensor.to(teacher._dtype) for tensor in teacher._inputs(teacher_hidden)]
        shorter, longer = sorted([ours, theirs], key=lambda inputs: len(inputs[1]))
        if len(longer[1]) > len(shorter[1]):
            longer[1:] = [tensor[: len(shorter[1])] for tensor in longer[1:]]
        target = TeacherLogits(theirs, teacher._transform.tempered(temperature))
        return Divergence(target, self._transform.tempered(temperature), self._dtype, reverse).total(*ours)

    def _inputs(self, hidden: Tensor) -> list[Tensor]:
        """Return the operands.

        Calling the layer for each chunk would make ZeRO-3 expect as many calls on every rank.
        """
        return [tensor for tensor in (hidden, self.layer.weight, self.layer.bias) if tensor is not None]


@torch.no_grad()
def _measure_logit_transform(model: Any, layer: nn.Linear) -> LogitTransform:
    """Find how the model scales or soft-caps its logits, by feeding known values through its head."""
    tiny, huge = 2.0**-30, 2.0**40
    known = torch.tensor([tiny, huge, -20.0, 3.0], device=layer.weight.device)

    def substitute(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return known.repeat(output.shape[-1])[: output.shape[-1]].expand(output.shape).clone()

    with layer.register_forward_hook(substitute):
        input_ids = torch.ones(1, 2, dtype=torch.long, device=known.device)
        seen = model(input_ids=input_ids, use_cache=False).logits[0, 0, : len(known)].float()
    scale, top = seen[0].item() / tiny, seen[1].item()
    transform = LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, top if top < scale * huge / 2 else None)
    if not torch.allclose(seen, transform(known), rtol=1e-4):
        raise InputError("model.name: this model changes its logits after the head in a way that is not supported")
    return transform
