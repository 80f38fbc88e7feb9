"""Splits the global batch across ranks and into micro-batches, and shrinks those after an out-of-memory error."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kubetune_api.errors import KubetuneError
from kubetune_trainer.data.rows import Row, Rows
from kubetune_trainer.data.sampling.batching import micro_batches, rows_of_rank
from kubetune_trainer.runtime.device import to_device
from kubetune_trainer.runtime.heartbeat import tick
from kubetune_trainer.runtime.seeding import derive_seed
from kubetune_trainer.runtime.world import World
from kubetune_trainer.storage.micro_batch_limit import MicroBatchLimit

log = logging.getLogger(__name__)

_SAVED_BY_SHARING = 0.75  # Attention still holds a shared prompt once for each row.


class DeviceMemoryError(KubetuneError):
    """The device is out of memory, and this attempt cannot retry with a smaller micro-batch."""

    reason = "OutOfMemory"


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]
    """The positions of its rows in the global batch."""
    is_padding: bool = False
    """Whether it only keeps this rank in lockstep with the others. Its row then has the loss weight zero."""


@dataclass
class MicroBatcher:
    world: World
    seed: int
    padded: bool
    micro_batch_tokens: int
    in_lockstep: bool
    limit: MicroBatchLimit
    pads_sequences: bool = False
    """Whether every row must have as many sequences as any other, because each takes a forward pass in lockstep."""

    def split(self, rows: Rows, groups: list[list[int]] | None = None) -> list[MicroBatch]:
        """Return this rank's micro-batches of all rows, or of those in `groups`. In lockstep, all get as many."""
        lengths = rows.lengths.tolist()
        units, sizes = [[row] for row in range(len(rows))], lengths
        if groups is not None:
            units, sizes = self._cut(groups, lengths, (rows.lengths - rows.supervised).tolist())

        def of_rank(rank: int) -> list[list[int]]:
            own = rows_of_rank(sizes, rank, self.world.size)
            return micro_batches(own, sizes, self.micro_batch_tokens, self.padded)

        batches = [MicroBatch([row for at in some for row in units[at]]) for some in of_rank(self.world.rank)]
        if self.in_lockstep:
            most = max(1, *(len(of_rank(rank)) for rank in range(self.world.size)))
            batches += [MicroBatch([lengths.index(min(lengths))], is_padding=True)] * (most - len(batches))
        return batches

    def _cut(
        self, groups: list[list[int]], lengths: list[int], prompts: list[int]
    ) -> tuple[list[list[int]], list[int]]:
        """Cut each group that is more than a micro-batch or a rank's share. Returns the parts, and their sizes."""
        saved = [0 if self.padded else int(prompt * _SAVED_BY_SHARING) for prompt in prompts]
        costs = [length - saving for length, saving in zip(lengths, saved, strict=True)]

        def size(unit: list[int]) -> int:
            return saved[unit[0]] + sum(costs[row] for row in unit)

        share = math.ceil(sum(map(size, groups)) / self.world.size)
        most = 0 if self.padded else min(self.micro_batch_tokens, share)
        units = [unit for rows in groups for unit in micro_batches(rows, costs, most - saved[rows[0]], padded=False)]
        return units, list(map(size, units))

    def load(self, rows: Rows, weights: NDArray[np.float64], step: int, batch: MicroBatch) -> tuple[list[Row], Tensor]:
        """Read a micro-batch's rows, each with its dropout seed, and send their loss weights to the device."""
        loaded = [rows.read(index, derive_seed(self.seed, "dropout", step, index)) for index in batch.indices]
        if self.pads_sequences and (count := rows.most_sequences) > 1:
            loaded = [row.padded_to(count) for row in loaded]
        own_weights = weights[batch.indices] * (not batch.is_padding)
        return loaded, to_device(torch.from_numpy(own_weights), self.world.device)

    def store(self, results: Tensor, batch: MicroBatch, values: Tensor) -> None:
        """Copy a micro-batch's per-row values into those of the global batch, with no device sync."""
        if not batch.is_padding:
            results.index_copy_(0, to_device(torch.tensor(batch.indices), results.device), values.detach().double())
        tick()

    def shrink(self, rows: Rows, batch: MicroBatch) -> None:
        """Halve the micro-batch size after `batch` ran out of memory, or raise if this attempt cannot go on."""
        lengths = rows.lengths[batch.indices].tolist()
        if len(lengths) == 1:
            raise DeviceMemoryError(
                f"one row of {lengths[0]:,} tokens does not fit in the device's memory. Lower data.maxLength, "
                "set runtime.gradientCheckpointing or model.quantization, or use a larger device"
            ) from None
        half = min(self.micro_batch_tokens, max(lengths) * len(lengths) if self.padded else sum(lengths)) // 2
        if self.in_lockstep:  # The other ranks are inside a collective, which cannot be undone.
            self.limit.lower_to(half)
            raise DeviceMemoryError(
                f"out of device memory. The next attempt lowers runtime.microBatchTokens to {half:,}"
            ) from None
        self.micro_batch_tokens = half
        log.warning("Out of device memory; going on with micro-batches of %d tokens", half)

    @torch.no_grad()
    def map(
        self,
        forward: Callable[[Sequence[Row], Tensor], Tensor],
        rows: Rows,
        weights: NDArray[np.float64],
        step: int,
        width: int,
    ) -> Tensor:
        """Run `forward` on each micro-batch with no gradients, and gather its [rows, width] output from all ranks."""
        results = torch.zeros(len(rows), width, dtype=torch.float64, device=self.world.device)
        while True:
            try:
                for batch in self.split(rows):
                    self.store(results, batch, forward(*self.load(rows, weights, step, batch)))
            except torch.OutOfMemoryError:
                self.shrink(rows, batch)
                results.zero_()
            else:
                return self.world.all_reduce_(results)
