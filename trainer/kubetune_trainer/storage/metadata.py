"""Writes and verifies the metadata of checkpoints and snapshots, which lists each file with its checksum."""

import time
from pathlib import Path

from pydantic import ValidationError

from kubetune_api.records import CheckpointMetadata
from kubetune_trainer.storage.checksums import checksum
from kubetune_trainer.storage.rundir import CHECKPOINTS, SNAPSHOTS, RunDirectory

_NAMES = {CHECKPOINTS: "checkpoint.json", SNAPSHOTS: "snapshot.json"}
_NFS_CACHE_SECONDS = 90


def write_metadata(tmp_path: Path, final: Path, metadata: CheckpointMetadata) -> None:
    (tmp_path / _metadata_path(final).name).write_text(metadata.to_json(indent=2))


def read_snapshot_metadata(folder: Path) -> CheckpointMetadata | None:
    """Read a snapshot's metadata, wherever the snapshot has been copied to."""
    return _read(folder / _NAMES[SNAPSHOTS])


def read_checkpoint_metadata(directory: RunDirectory, step: int) -> CheckpointMetadata | None:
    return _read(_metadata_path(directory.checkpoint(step)))


def _read(path: Path) -> CheckpointMetadata | None:
    try:
        return CheckpointMetadata.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


def find_corruption(directory: RunDirectory, run_id: str, step: int) -> str | None:
    """Verify a checkpoint and its snapshot. Returns what is wrong, if anything."""
    if damage := _corruption(directory.checkpoint(step), run_id, step):
        return damage
    snapshot = snapshot_step_of(directory, step)
    if snapshot is not None and (damage := _corruption(directory.snapshot(snapshot), run_id, snapshot)):
        return f"in its snapshot {directory.snapshot(snapshot).name}, {damage}"
    return None


def snapshot_step_of(directory: RunDirectory, step: int) -> int | None:
    metadata = read_checkpoint_metadata(directory, step)
    return metadata.snapshot if metadata else None


def best_step_of(directory: RunDirectory, step: int) -> int | None:
    metadata = read_checkpoint_metadata(directory, step)
    return metadata.best if metadata else None


def wait_until_visible(folder: Path) -> Path:
    """Wait for a folder that rank 0 wrote, which another node's NFS client may not show for a minute."""
    deadline = time.monotonic() + _NFS_CACHE_SECONDS
    while not _metadata_path(folder).exists():
        if time.monotonic() > deadline:
            raise FileNotFoundError(f"this node cannot see {folder}. Every node needs the same run directory")
        time.sleep(1)
    return folder


def _corruption(folder: Path, run_id: str, step: int) -> str | None:
    """Verify one folder. A failing disk raises, and does not count as corruption: it may heal."""
    if (metadata := _read(_metadata_path(folder))) is None:
        return f"{_metadata_path(folder).name} is missing or unreadable"
    if (metadata.run_id, metadata.step) != (run_id, step):
        return f"it is step {metadata.step} of run {metadata.run_id}"
    for name, expected in metadata.files.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if checksum(folder / name) != expected:
            return f"{name} does not match its checksum"
    return None


def _metadata_path(folder: Path) -> Path:
    return folder / _NAMES[folder.parent.name]
