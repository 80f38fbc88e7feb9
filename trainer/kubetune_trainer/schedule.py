"""The learning rate as a function of the steps done, so that there is no scheduler to restore."""

import math
from collections.abc import Callable
from decimal import Decimal

from kubetune_api.spec.training import TrainingSpec

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1.0,
}


def warmup_steps(training: TrainingSpec, total: int) -> int:
    if training.warmup_steps is not None:
        return training.warmup_steps
    # The first step of a warm-up has the rate 0, which a run of one step cannot spare.
    return min(math.ceil(Decimal(str(training.warmup_ratio)) * total), total - 1)


def multiplier(training: TrainingSpec, done: int, warmup: int, total: int) -> float:
    """The share of the peak rate for the update that follows `done` steps."""
    if done < warmup:
        return done / warmup
    floor = training.min_learning_rate_ratio
    return floor + (1 - floor) * _DECAYS[training.schedule]((done - warmup) / (total - warmup))
