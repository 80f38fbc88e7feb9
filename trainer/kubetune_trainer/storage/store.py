"""Keeps a run's checkpoints, and the snapshots of the base model that they stand on."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.storage.seal import find_damage, snapshot_under, write_seal
from kubetune_trainer.storage.staging import Staging

log = logging.getLogger(__name__)

Writer = Callable[[Path], None]


@dataclass(frozen=True)
class Store:
    """Only the leader writes, chooses and removes. Nothing goes until what replaces it is complete."""

    directory: RunDirectory
    staging: Staging
    run_id: str
    keep: int

    def save_checkpoint(self, step: int, snapshot: int | None, write: Writer) -> int:
        """Returns its size in bytes."""
        size = self._save(self.directory.checkpoint(step), step, snapshot, write)
        self._collect()
        return size

    def save_snapshot(self, step: int, write: Writer) -> None:
        self._save(self.directory.snapshot(step), step, None, write)
        self._collect(in_use=step)

    def choose(self) -> tuple[int, int | None]:
        """The step of the newest checkpoint that verifies, or 0, and of its snapshot. All that is newer is removed."""
        for step in reversed(self.directory.checkpoint_steps()):
            if not (damage := find_damage(self.directory, self.run_id, step)):
                break
            log.warning("%s is damaged (%s); going back to what came before", self.directory.checkpoint(step), damage)
            self.staging.discard(self.directory.checkpoint(step))
        else:
            step = 0
        self._collect()
        return step, snapshot_under(self.directory, step)

    def _save(self, final: Path, step: int, snapshot: int | None, write: Writer) -> int:
        with self.staging.publish(final) as draft:
            draft.mkdir()
            write(draft)
            write_seal(draft, final, self.run_id, step, snapshot)
            return sum(path.stat().st_size for path in draft.iterdir())

    def _collect(self, in_use: int | None = None) -> None:
        """Checkpoints go first, so that none is ever left without its snapshot."""
        steps = self.directory.checkpoint_steps()
        for step in steps[: -self.keep]:
            self.staging.discard(self.directory.checkpoint(step))
        needed = {in_use, *(snapshot_under(self.directory, step) for step in steps[-self.keep :])}
        for step in self.directory.snapshot_steps():
            if step not in needed:
                self.staging.discard(self.directory.snapshot(step))
