"""The base under the adapter, and ReLoRA's merges into it.

The snapshot on the volume is the master copy, in float32. A merge adds to that copy, and the weights that compute are
rounded afresh from it, so rounding never accumulates. A merge and a resume read the same file, and so cannot differ.
"""

from pathlib import Path
from typing import Any

import torch

from kubetune_api.records import Saved
from kubetune_trainer.adapters import Adapter
from kubetune_trainer.model.base import Base
from kubetune_trainer.model.tensors import require_finite
from kubetune_trainer.optimizer import Optimizer
from kubetune_trainer.parallel.world import World
from kubetune_trainer.storage.seal import visible
from kubetune_trainer.storage.store import Store


class Foundation:
    """What the adapter stands on: the job's starting model, or the newest snapshot."""

    def __init__(self, base: Base, store: Store, world: World, snapshot: int | None) -> None:
        self._base, self._spec, self._store, self._world = base, base.manifest.spec, store, world
        self.snapshot = snapshot
        something_is_frozen = self._spec.adapter_type != "none" or self._spec.model.train or self._spec.model.freeze
        if snapshot is None and base.is_derived and something_is_frozen:
            # Its frozen weights exist nowhere else, and the adapter needs a base that it can name.
            world.from_leader(lambda: store.save_snapshot(0, lambda folder: base.save(folder, base.load())))
            self.snapshot = 0

    @property
    def saved(self) -> Saved | None:
        return None if self.snapshot is None else Saved(step=self.snapshot, path=str(self._folder(self.snapshot)))

    def load(self) -> Any:
        return self._base.load(None if self.snapshot is None else visible(self._folder(self.snapshot)))

    def merge_is_due(self, step: int, total: int) -> bool:
        return self._spec.relora is not None and step % self._spec.relora.every == 0 and step < total

    def merge(self, step: int, adapter: Adapter, optimizer: Optimizer) -> Saved:
        """Fold the adapter into a new snapshot, and start it again on that."""
        assert self._spec.relora

        def write(folder: Path) -> None:
            master = self.load()
            if not adapter.merges:
                adapter.round_as_trained(master, self._world.device, adapted_only=True)
            adapter.merge_into(master, torch.float32)
            require_finite(dict(master.named_parameters()), step)
            self._base.save(folder, master)

        self._world.from_leader(lambda: self._store.save_snapshot(step, write))
        self.move_to(step, adapter)
        stale = {"adapter": adapter.layer_tensors(), "all": optimizer.parameters, "none": {}}
        optimizer.forget(stale[self._spec.relora.reset_optimizer].values())
        return Saved(step=step, path=str(self._folder(step)))

    def move_to(self, snapshot: int | None, adapter: Adapter) -> None:
        if snapshot != self.snapshot:
            self.snapshot = snapshot
            adapter.restart_on(self.load(), snapshot)

    def _folder(self, step: int) -> Path:
        return self._store.directory.snapshot(step)
