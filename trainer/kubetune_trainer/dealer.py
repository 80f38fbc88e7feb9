"""Has rows worked on, by all processes together, in micro-batches that fit the device."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kubetune_api.errors import KubetuneError
from kubetune_trainer.data.batching import micro_batches, share
from kubetune_trainer.data.rows import Row, Rows
from kubetune_trainer.liveness import beat
from kubetune_trainer.parallel.world import World
from kubetune_trainer.seeding import derive_seed

log = logging.getLogger(__name__)

Work = Callable[[Sequence[Row], list[int]], Tensor]
"""Given a micro-batch and the indices of its rows, it returns some numbers for each row: [rows, width]."""


class DeviceMemoryError(KubetuneError):
    """One row alone does not fit."""

    reason = "OutOfMemory"


@dataclass
class Dealer:
    world: World
    seed: int
    padded: bool
    micro_batch_tokens: int

    def deal(
        self, rows: Rows, step: int, work: Work, width: int = 1, begin: Callable[[], None] = lambda: None
    ) -> NDArray[np.float64]:
        """The numbers of all rows. Where memory runs out, this process starts again from `begin` with less."""
        lengths = rows.lengths.tolist()
        mine = share(lengths, self.world.rank, self.world.size)
        results = torch.zeros(len(rows), width, dtype=torch.float64, device=self.world.device)
        while True:
            begin()
            try:
                for batch in micro_batches(mine, lengths, self.micro_batch_tokens, self.padded):
                    read = [rows.read(index, derive_seed(self.seed, "dropout", step, index)) for index in batch]
                    results[batch] = work(read, batch).detach().double()
                    beat()
                break
            except torch.OutOfMemoryError:
                self._halve([lengths[index] for index in batch])
        return self.world.sum_(results).cpu().numpy()

    def _halve(self, lengths: list[int]) -> None:
        if len(lengths) == 1:
            raise DeviceMemoryError(
                f"one row of {lengths[0]:,} tokens does not fit in the device's memory. "
                "Lower data.maxLength, set model.quantization, or use a larger device"
            ) from None
        self.micro_batch_tokens = (max(lengths) * len(lengths) if self.padded else sum(lengths)) // 2
        log.warning("Out of device memory; going on with micro-batches of %d tokens", self.micro_batch_tokens)
