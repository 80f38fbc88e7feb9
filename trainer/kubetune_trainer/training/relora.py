"""Holds the base model under the adapter, and merges the adapter into it for ReLoRA.

The snapshot on the volume is the master copy, in float32. A merge adds to that copy, and the weights that compute are
rounded afresh from it, without bias, so rounding neither accumulates nor undoes a merge. A merge and a resume read the
same file, and so cannot differ.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kubetune_api.records import Saved
from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.weights.tensors import require_finite
from kubetune_trainer.parallel.strategy import Strategy
from kubetune_trainer.runtime.codecs import TENSORS
from kubetune_trainer.runtime.world import World
from kubetune_trainer.storage.checkpoints import CheckpointManager
from kubetune_trainer.storage.metadata import wait_until_visible
from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.storage.sharded_state import ShardedStateDict
from kubetune_trainer.training import continuation


class BaseWeights:
    """Every job loads its model through this: the starting model, or under ReLoRA the newest snapshot."""

    def __init__(
        self, base: ModelSource, manager: CheckpointManager, world: World, snapshot: int | None, dtype: torch.dtype
    ) -> None:
        self._base, self._spec, self._manager, self._world = base, base.manifest.spec, manager, world
        self.snapshot, self._dtype = snapshot, dtype
        if snapshot is None and base.needs_first_snapshot:
            world.on_rank0(lambda: manager.save_snapshot(0, self._write_first))
            self.snapshot = 0

    @property
    def directory(self) -> RunDirectory:
        return self._manager.directory

    @property
    def saved(self) -> Saved | None:
        return None if self.snapshot is None else Saved(step=self.snapshot, path=str(self._folder(self.snapshot)))

    @property
    def is_continued(self) -> bool:
        return self._base.inputs.origin is not None

    def load(self) -> tuple[Any, TrainableParams]:
        """Load the plain model, and build new trainable parameters beside it."""
        model = self._base.load(None if self.snapshot is None else wait_until_visible(self._folder(self.snapshot)))
        return model, TrainableParams(model, self._base, self.snapshot, self._world.device, self._dtype)

    def merge_is_due(self, step: int, total: int) -> bool:
        return self._spec.relora is not None and step % self._spec.relora.every == 0 and step < total

    def merge(self, step: int, strategy: Strategy) -> Saved:
        """Merge the adapter into a new snapshot, reinitialise it on that, and reset the optimizer state."""
        assert self._spec.relora
        trained = ShardedStateDict(self._world.gather(strategy.state_dict(), TENSORS))
        self._world.on_rank0(lambda: self._manager.save_snapshot(step, lambda to: self._write(to, trained, step)))
        self.move_to(step, strategy)
        stale = {"adapter": strategy.adapter.layer_tensors(), "all": strategy.adapter.trained(), "none": {}}
        strategy.reset_optimizer_state(stale[self._spec.relora.reset_optimizer])
        return Saved(step=step, path=str(self._folder(step)))

    def move_to(self, snapshot: int | None, strategy: Strategy) -> None:
        """Put the live model on another snapshot, with a reinitialised adapter."""
        if snapshot != self.snapshot:
            strategy.load_state_dict(ShardedStateDict([self._rebase(snapshot, strategy).layer_tensors()]))

    def rewind(self, strategy: Strategy) -> None:
        """Give the live model the weights with which the run began."""
        strategy.load_state_dict(ShardedStateDict([self._rebase(None, strategy).tensors()]))

    def load_origin(self, strategy: Strategy) -> None:
        """Give the live model the base, the weights and the optimizer state that training.continueFrom names."""
        assert self._base.inputs.origin
        if self._base.needs_first_snapshot and self.snapshot is None:  # It was rewound, and the copy may be pruned.
            self._world.on_rank0(lambda: self._manager.save_snapshot(0, self._write_first))
            self.move_to(0, strategy)
        continuation.load_state(self._base.manifest, self._base.inputs.origin, strategy)

    def _write_first(self, folder: Path) -> None:
        if (origin := self._base.inputs.origin) and origin.snapshot is not None:
            continuation.copy_snapshot(self._base.manifest, origin, folder)
        else:
            self._base.save(folder, self._base.load())

    def _rebase(self, snapshot: int | None, strategy: Strategy) -> TrainableParams:
        """Replace the frozen weights under the adapter. Returns an adapter that is newly initialised on them."""
        self.snapshot = snapshot
        _, fresh = self.load()
        fresh.start()
        strategy.adapter.rebase(fresh, strategy.assign)
        return fresh

    def _write(self, folder: Path, trained: ShardedStateDict, step: int) -> None:
        master, adapter = self.load()
        adapter.load(trained.like)
        unpacked = () if adapter.merges else adapter.layers.keys() & adapter.quantized

        def final(name: str, stored: Tensor) -> Tensor:
            weight = (
                trained.like(name, stored) if name in adapter.fully_trained else adapter.merged(name, stored, unpacked)
            )
            require_finite({name: weight}, step)
            return weight.float() if weight.is_floating_point() else weight

        self._base.save(folder, master, final, torch.float32)

    def _folder(self, step: int) -> Path:
        return self._manager.directory.snapshot(step)
