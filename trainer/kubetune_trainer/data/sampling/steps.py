"""Samples the global batch of each step. It depends on the data, the seed and the step, and on nothing else."""

import math
from decimal import Decimal

import numpy as np

from kubetune_api.spec.training import TrainingSpec
from kubetune_trainer.data.rows import Integers
from kubetune_trainer.runtime.seeding import derive_seed

_MOST_EPOCHS = 20


def permutation(count: int, *seed: int | str) -> Integers:
    """Shuffle indices from a raw bit stream, which NumPy keeps the same in every release, unlike `shuffle`."""
    return np.argsort(np.random.PCG64(derive_seed(*seed)).random_raw(count), kind="stable")


class StepPlan:
    def __init__(self, rows: int, training: TrainingSpec, shuffle: bool, least_steps: int = 0) -> None:
        """Unless `training` gives a length, there are as many epochs as make `least_steps`."""
        self._row_count, self._training, self._shuffle = rows, training, shuffle
        self._epoch, self._order = -1, np.arange(rows)
        self.per_epoch = math.ceil(rows / training.batch_size)
        epochs = training.epochs or min(max(1, math.ceil(least_steps / max(1, self.per_epoch))), _MOST_EPOCHS)
        self.total = training.max_steps or math.ceil(Decimal(str(epochs)) * self.per_epoch)

    def indices(self, step: int) -> Integers:
        """Return the row indices of a step, counted from 1."""
        epoch, position = divmod(step - 1, self.per_epoch)
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, permutation(self._row_count, self._training.seed, "epoch", epoch)
        size = self._training.batch_size
        return self._order[position * size : (position + 1) * size]
