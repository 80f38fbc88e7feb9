"""The rules by which an attempt chooses a run directory, takes it over, and replaces the run in it."""

import hashlib
import os
import shutil
import uuid
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from kubetune_api.environment import OWNER_VARIABLE
from kubetune_api.errors import InputError
from kubetune_api.job import BASE_DIR_ANNOTATION
from kubetune_api.manifest import Manifest
from kubetune_api.records import RunRecord
from kubetune_api.runid import differences, run_id
from kubetune_trainer.inputs import origin, pinning
from kubetune_trainer.storage import exports, volume
from kubetune_trainer.storage.rundir import (
    CONTENTS,
    EXPORTS,
    IMAGES,
    JOB,
    LIMITS,
    METRICS,
    RECORD,
    RESULT,
    STARTS,
    TRACKING,
    RunDirectory,
    how_to_start_again,
    read_export_record,
)
from kubetune_trainer.storage.staging import ATTEMPTS, Attempt, Staging

_OWNER = ".owner"


def owners_suffix(directory: RunDirectory, manifest: Manifest, attempt: Attempt) -> str:
    """Return what to append to the directory's name if a job of another namespace, or other volumes, owns it.

    Every node comes to the same answer, and so does a job that is deleted and applied again.
    """
    if not (owner := os.environ.get(OWNER_VARIABLE)):
        return ""
    own = directory.with_suffix(f"-{owner}")
    with _writing(directory):
        jobs = None if _is_taken(directory, manifest, owner) else _register(directory.root, owner, attempt.series)
        suffix = "" if jobs else f"-{owner}"
        jobs = jobs or _register(own.root, owner, attempt.series)
    # A job that has lost the directory to a later one and still runs is not deleted: it is another cluster's.
    is_displaced = jobs and jobs[-1] != attempt.series
    return f"-{hashlib.sha256(attempt.series.encode()).hexdigest()[:10]}" if is_displaced else suffix


def expected_suffix(directory: RunDirectory, manifest: Manifest) -> str:
    """Return what `owners_suffix` would give a new job of this owner, and write nothing."""
    if not (owner := os.environ.get(OWNER_VARIABLE)):
        return ""
    with _writing(directory):
        is_anothers = (directory / _OWNER).exists() and not (directory / _OWNER / owner).exists()
        return f"-{owner}" if is_anothers or _is_taken(directory, manifest, owner) else ""


def check_claim(directory: RunDirectory, manifest: Manifest, overwrite: bool) -> None:
    """Refuse a directory in which this run would destroy the user's files or another run. It only reads."""
    if (
        manifest.spec.training.continue_from
        and origin.directory_of(manifest).root.resolve() == directory.root.resolve()
    ):
        raise InputError(
            f"{origin.FIELD} starts a new run, which cannot replace {directory.root}. Choose another --output"
        )
    _refuse_foreign_files(directory, manifest)
    if not overwrite:
        _refuse_another_run(directory, manifest)


def claim(directory: RunDirectory, manifest: Manifest, attempt: Attempt, overwrite: bool) -> Staging:
    """Become the only attempt that can write here. A result that is worth keeping stays until something changes."""
    check_claim(directory, manifest, overwrite)
    with _writing(directory):
        staging = Staging.claim(directory.root, attempt)
    if not (overwrite or directory.has_succeeded()):
        staging.discard(directory / RESULT)
    return staging


def clear(directory: RunDirectory, staging: Staging) -> None:
    """Remove the run, and none of the user's files. What a crash leaves of it is still a consistent run."""
    staging.discard(directory / RESULT)
    for name in EXPORTS:
        exports.withdraw(directory / name, staging)
    for step in reversed(directory.checkpoint_steps()):
        staging.discard(directory.checkpoint(step))
    for step in directory.snapshot_steps():
        staging.discard(directory.snapshot(step))
    for name in (METRICS, STARTS, TRACKING, LIMITS, IMAGES, JOB, RECORD):
        staging.discard(directory / name)


def _register(root: Path, owner: str, job: str) -> list[str] | None:
    """Add a job to the directory's owner file. Returns the jobs in order of arrival, or None if another owns it."""
    folder = root / _OWNER
    if not folder.exists():
        (tmp_path := root / f"{_OWNER}.{uuid.uuid4().hex}").mkdir(parents=True)
        (tmp_path / owner).touch()
        with suppress(OSError):  # It fails if another's folder, with its file, has got there first.
            tmp_path.rename(folder)
        shutil.rmtree(tmp_path, ignore_errors=True)
    if not (folder / owner).exists():
        return None
    if job not in (folder / owner).read_text().split():
        with (folder / owner).open("a") as file:
            file.write(f"{job}\n")
    return list(dict.fromkeys((folder / owner).read_text().split()))


def _is_taken(directory: RunDirectory, manifest: Manifest, owner: str) -> bool:
    return directory.with_suffix(f"-{owner}").root.exists() or _has_other_inputs(directory, manifest)


def _has_other_inputs(directory: RunDirectory, manifest: Manifest) -> bool:
    """Whether a run that no owner has claimed, such as one of release 0.1.0, has trained on other files."""
    if (directory / _OWNER).exists() or not directory.holds_work() or not (record := directory.record()):
        return False
    return bool(pinning.changes_in_what_is_left(directory, manifest, record))


def _writing(directory: RunDirectory) -> AbstractContextManager[None]:
    return volume.writing(f"the run directory {directory.root}")


def _refuse_foreign_files(directory: RunDirectory, manifest: Manifest) -> None:
    if not _holds_a_run(directory):
        for name in CONTENTS:
            if (directory / name).exists() and not _is_left_by_an_attempt(directory, name):
                raise InputError(
                    f"{directory.root} is not a run directory, and its {name} would be lost. Choose another"
                )
    for path in pinning.local_paths(manifest):
        if any(path.resolve().is_relative_to((directory / name).resolve()) for name in CONTENTS):
            raise InputError(f"the job reads {path}, which this run would replace. Move it out of {directory.root}")


def _holds_a_run(directory: RunDirectory) -> bool:
    if (directory / RECORD).exists() or any(read_export_record(directory / name) for name in EXPORTS):
        return True
    return (directory / ATTEMPTS).exists() and bool(directory.checkpoint_steps() or directory.snapshot_steps())


def _is_left_by_an_attempt(directory: RunDirectory, name: str) -> bool:
    """Whether an attempt that did not get as far as run.json wrote this."""
    path = directory / name
    if not (directory / ATTEMPTS).exists():
        return False
    if path.is_dir():
        return not any(path.iterdir())
    if name == JOB:
        return BASE_DIR_ANNOTATION.encode() in path.read_bytes()
    return name == IMAGES or (name == RESULT and directory.result() is not None)


def _refuse_another_run(directory: RunDirectory, manifest: Manifest) -> None:
    record = directory.record()
    if record is None and directory.holds_work():
        raise InputError(
            f"{directory / RECORD} is missing, so nothing tells what this run has trained on. "
            f"Restore it, or {how_to_start_again()}"
        )
    if record and record.run_id != run_id(manifest.spec):
        fields = []
        with suppress(InputError):
            fields = differences(directory.manifest().spec, manifest.spec)
        raise InputError(
            f"{directory.root} holds another run, which differs in {', '.join(fields) or 'its run id'}. "
            f"Choose another --output, or replace that run with --overwrite{_longer(directory, record, fields)}"
        )


def _longer(directory: RunDirectory, record: RunRecord, fields: list[str]) -> str:
    """Word the advice for one who changed the run's length."""
    if not {"training.epochs", "training.maxSteps"} & {*fields}:
        return ""
    when = "" if record.finished else " once it has finished"
    return f". To train it longer{when}, set {origin.FIELD} to {directory.root}, with another --output"
