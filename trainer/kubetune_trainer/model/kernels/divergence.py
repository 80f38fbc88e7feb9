"""Two linear heads fused with the KL divergence between them. Only one chunk of either's logits exists at any time."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from kubetune_trainer.model.kernels.cross_entropy import HeadLoss, LogitTransform, pieces


@dataclass(frozen=True)
class TeacherLogits:
    inputs: list[Tensor]
    """The teacher's hidden states, its head's weight, and any bias."""
    transform: LogitTransform

    def output(self, part: slice) -> Tensor:
        hidden, *weights = self.inputs
        return linear(hidden[part], *weights)


@dataclass(frozen=True)
class Divergence(HeadLoss):
    """KL(teacher, student) at each position, or with `reverse` KL(student, teacher)."""

    teacher: TeacherLogits
    transform: LogitTransform
    dtype: torch.dtype
    reverse: bool
    heads: ClassVar[int] = 2

    def _of_chunk_(self, part: slice, output: Tensor, with_gradients: bool) -> Tensor:
        losses, of_logs_ = [], _reverse_ if self.reverse else _forward_
        for piece, theirs in pieces(output, self.teacher.output(part)):
            logits = self.transform(piece.float())
            loss, grads = of_logs_(logits.log_softmax(1), self.teacher.transform(theirs.float()).log_softmax(1))
            losses.append(loss)
            if with_gradients:
                piece.copy_(self.transform.backward_(grads, logits))
        return torch.cat(losses)


def _forward_(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Return each position's divergence, and its gradient by the student's logits. This uses up both arguments."""
    wanted = teacher.exp()
    losses = teacher.sub_(student).mul_(wanted).sum(1)
    return losses, student.exp_().sub_(wanted)


def _reverse_(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    terms = teacher.sub_(student).mul_(own := student.exp_()).neg_()
    losses = terms.sum(1)
    return losses, terms.addcmul_(own, losses[:, None], value=-1)
