"""A task is a way to encode rows, plus a loss."""

from collections.abc import Callable
from dataclasses import dataclass

from kubetune_api.spec import Spec
from kubetune_trainer.model.base import Base
from kubetune_trainer.tasks import sft
from kubetune_trainer.tasks.base import Encoder, Objective

__all__ = ["TASKS", "Encoder", "Objective"]


@dataclass(frozen=True)
class Task:
    encoder: Callable[[Spec, Base], Encoder]
    objective: Callable[[Spec], Objective]


TASKS = {"sft": Task(sft.ConversationEncoder, sft.NextTokenLoss)}
