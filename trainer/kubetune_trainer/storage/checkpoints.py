"""Checkpoints: folders of files that are listed with their checksums. None holds a pickle."""

import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from kubetune_api.records import CheckpointRecord
from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.storage.staging import Staging

log = logging.getLogger(__name__)

RECORD = "checkpoint.json"
_NFS_CACHE_SECONDS = 90


@dataclass(frozen=True)
class Checkpoints:
    """Only the leader writes, chooses and removes them."""

    directory: RunDirectory
    staging: Staging
    run_id: str
    keep: int

    def save(self, step: int, write: Callable[[Path], None]) -> int:
        """Returns the size in bytes. Older checkpoints go only once this one is complete."""
        with self.staging.publish(self.directory.checkpoint(step)) as draft:
            draft.mkdir()
            write(draft)
            record = CheckpointRecord(run_id=self.run_id, step=step, files=_checksums(draft))
            (draft / RECORD).write_text(record.to_json(indent=2))
            size = sum(path.stat().st_size for path in draft.iterdir())
        self._prune()
        return size

    def choose(self) -> int:
        """The step of the newest checkpoint that verifies, or 0. Newer, damaged ones are removed."""
        for step in reversed(self.directory.checkpoint_steps()):
            if not (damage := find_damage(self.directory, self.run_id, step)):
                self._prune()  # The last attempt may have died between a save and its pruning.
                return step
            log.warning("%s is damaged (%s); going back to what came before", self.directory.checkpoint(step), damage)
            self.staging.discard(self.directory.checkpoint(step))
        return 0

    def _prune(self) -> None:
        for step in self.directory.checkpoint_steps()[: -self.keep]:
            self.staging.discard(self.directory.checkpoint(step))


def find_damage(directory: RunDirectory, run_id: str, step: int) -> str | None:
    """What is wrong with a checkpoint, if anything. A failing disk is an error, not damage: it may heal."""
    folder = directory.checkpoint(step)
    try:
        record = CheckpointRecord.model_validate_json((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return f"{RECORD} is missing or unreadable"
    if (record.run_id, record.step) != (run_id, step):
        return f"it is step {record.step} of run {record.run_id}"
    for name, checksum in record.files.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if _checksum(folder / name) != checksum:
            return f"{name} does not match its checksum"
    return None


def await_checkpoint(folder: Path) -> None:
    """Another node's NFS client may go on saying for a minute that the leader's choice is not there."""
    deadline = time.monotonic() + _NFS_CACHE_SECONDS
    while not (folder / RECORD).exists():
        if time.monotonic() > deadline:
            raise FileNotFoundError(f"this node cannot see {folder}. Every node needs the same run directory")
        time.sleep(1)


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: _checksum(path) for path in sorted(folder.iterdir())}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
