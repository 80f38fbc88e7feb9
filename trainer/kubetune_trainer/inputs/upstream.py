"""Finds the run whose export model.fromJob names. The launcher imports this, so it never imports torch."""

import logging
from dataclasses import replace
from pathlib import Path

from kubetune_api.errors import BelowRequirementError, InputError
from kubetune_api.manifest import Manifest
from kubetune_api.upstream import accepts, at_revision, is_unresolved, revision_of, run_of
from kubetune_trainer.storage.exports import model_digest
from kubetune_trainer.storage.rundir import MODEL, RECORD, RunDirectory

log = logging.getLogger(__name__)

_FIELD = "model.fromJob"


def resolve(manifest: Manifest, runs: Path) -> Manifest:
    """Point model.fromJob at a run under `runs`/NAME: that of model.revision, else the one that was run last.

    Where the current folder has no such runs, those beside the manifest count.
    """
    model = manifest.spec.model
    if not model.from_job:
        return manifest
    places = [start / runs / model.from_job for start in (Path.cwd(), manifest.base_dir)]
    folder = next(filter(_runs_in, places), places[0])
    candidates = _runs_in(folder)
    if model.revision != "main":
        if manifest.upstream and manifest.upstream.exists():
            return manifest
        run = run_of(model.revision)
        candidates = [one for one in candidates if _name_of(one) == run]
        if manifest.upstream or not (candidates and is_unresolved(manifest.spec)):
            return replace(manifest, upstream=candidates[0].root if candidates else manifest.upstream or folder / run)
    if not candidates:
        raise InputError(
            f"{_FIELD}: {folder} holds no run of job {model.from_job}. Run that job first, from this folder"
        )
    latest = max(candidates, key=_last_run_at)
    if model.revision == "main":
        _refuse_cycle(manifest, latest)
    revision = _revision_of(latest, model.from_job)
    log.info("Starting from the model of job %s, revision %s, in %s", model.from_job, revision, latest.root)
    return replace(manifest, spec=at_revision(manifest.spec, revision), upstream=latest.root)


def require_success(manifest: Manifest) -> None:
    """Refuse to start a run from an upstream run that did not succeed."""
    if (job := manifest.spec.model.from_job) and manifest.upstream:
        _revision_of(RunDirectory(manifest.upstream), job)


def require_same_export(manifest: Manifest) -> None:
    """Refuse an upstream model other than the one that model.revision names."""
    model = manifest.spec.model
    if not (model.from_job and manifest.upstream):
        return
    if not (folder := manifest.upstream / MODEL).exists():
        raise InputError(f"{_FIELD}: the model of job {model.from_job} is no longer in {folder}")
    if not accepts(manifest.spec, revision := revision_of(run_of(model.revision), model_digest(folder))):
        raise InputError(
            f"model.revision is {model.revision}, but the model in {manifest.upstream} is {revision}. "
            f"If job {model.from_job} was exported again, run it with its earlier export settings to get the old model"
        )


def mark_as_latest(directory: RunDirectory, job: str) -> None:
    """Make a finished run that is run again the one that model.fromJob finds."""
    siblings = _runs_in(directory.root.parent) if directory.root.parent.name == job else []
    if siblings and max(siblings, key=_last_run_at) != directory:
        (directory / RECORD).touch()


def _runs_in(folder: Path) -> list[RunDirectory]:
    return [RunDirectory(path.parent) for pattern in (RECORD, f"*/{RECORD}") for path in sorted(folder.glob(pattern))]


def _last_run_at(directory: RunDirectory) -> int:
    return (directory / RECORD).stat().st_mtime_ns


def _name_of(directory: RunDirectory) -> str:
    """Return the run id, with the suffix that its directory has in a cluster."""
    result = directory.result()
    return (result and result.run_id) or directory.require_record().run_id


def _revision_of(directory: RunDirectory, job: str) -> str:
    result, what = directory.result(), f"{_FIELD}: the run of job {job} in {directory.root}"
    if directory.record() is None:
        raise InputError(f"model.revision: job {job} has no run in {directory.root}")
    if result and result.reason == BelowRequirementError.reason:
        raise InputError(f"{what} missed its evaluation.require, so no job starts from it: {result.message}")
    if not (result and result.outcome == "Succeeded"):
        how = f"failed ({result.message})" if result and result.outcome == "Failed" else "has not finished"
        raise InputError(f"{what} {how}. Run that job to its end first")
    if MODEL not in result.exports or not directory.has_export(MODEL):
        raise InputError(f"{what} has no model/. Run that job again, with export.merged: true")
    return revision_of(_name_of(directory), model_digest(directory / MODEL))


def _refuse_cycle(manifest: Manifest, directory: RunDirectory) -> None:
    """Refuse a run that stems from this job. Each of the two would start a new run of the other, without end."""
    chain = [manifest.name, str(manifest.spec.model.from_job)]
    while directory.record() and (earlier := directory.manifest()).upstream:
        chain.append(name := str(earlier.spec.model.from_job))
        if name in chain[:-1]:
            raise InputError(f"{_FIELD} forms a cycle: {' -> '.join(chain)}. Give one of these jobs a model.name")
        directory = RunDirectory(earlier.upstream)
