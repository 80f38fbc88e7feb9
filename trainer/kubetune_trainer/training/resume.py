"""Checks that a run can go on to the model that an uninterrupted run of this manifest would give."""

import json
import logging
from importlib.metadata import version
from pathlib import Path

import torch

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import EvaluationRecord, RunRecord, parse_metrics
from kubetune_api.runid import run_id, step_selection
from kubetune_trainer.inputs import origin, pinning, scorers
from kubetune_trainer.lifecycle.worker_config import WorkerConfig
from kubetune_trainer.runtime.hardware import dtype_for
from kubetune_trainer.storage.checkpoints import CheckpointManager
from kubetune_trainer.storage.metadata import find_corruption
from kubetune_trainer.storage.rundir import (
    EXPORTS,
    IMAGES,
    METRICS,
    RunDirectory,
    how_to_start_again,
    read_export_record,
)
from kubetune_trainer.telemetry.history import History
from kubetune_trainer.training.early_stopping import EarlyStopper
from kubetune_trainer.training.state import replay_metrics

log = logging.getLogger(__name__)

_LIBRARIES = ("kubetune", "torch", "transformers", "tokenizers", "datasets")


def pin_run(config: WorkerConfig, resumes: bool, device: torch.device) -> RunRecord:
    """Pin the run's inputs in its record. On a resume, refuse any that have changed."""
    manifest, earlier = config.manifest, None if config.overwrite else config.directory.record()
    is_kept = resumes or not (manifest.spec.model.from_job or manifest.spec.training.continue_from)
    pinned, versions = pinning.pin(manifest, earlier if is_kept else None), {name: version(name) for name in _LIBRARIES}
    model_files = pinning.hash_models(manifest, earlier)
    if not (earlier and resumes):
        dtype = dtype_for(manifest.spec, device)
        return RunRecord(
            **dict(pinned),
            run_id=run_id(manifest.spec),
            changed_defaults=manifest.spec.changed_defaults,
            dtype=dtype,
            versions=versions,
            model_files=model_files,
        )
    pinning.refuse(pinning.model_changes(earlier, model_files))
    pinning.refuse(
        pinning.changes(earlier.fingerprints, pinned.fingerprints),
        advice=". To keep what it has learned, first write its last checkpoint with `kubetune export`, "
        "and name that as model.name",
    )
    if (earlier.dtype, manifest.spec.runtime.strategy) == ("float16", "deepspeed"):
        raise InputError(
            "runtime.strategy: model.dtype came to float16 when this run began, which deepspeed cannot take. "
            f"Use fsdp, or {how_to_start_again()}"
        )
    if other := [
        f"{name} {old} (now {versions.get(name)})"
        for name, old in earlier.versions.items()
        if old != versions.get(name)
    ]:
        log.warning("This run began under %s. Its bytes may differ from an uninterrupted run's", ", ".join(other))
    finished = earlier.finished if _is_only_scored_again(config, earlier) else None
    return earlier.model_copy(update={"model_files": model_files, "finished": finished})


def _is_only_scored_again(config: WorkerConfig, record: RunRecord) -> bool:
    """Whether the run's end still stands, and only its figures are out of date."""
    if not record.finished or record.finished.selection != step_selection(config.manifest.spec):
        return False
    return not find_corruption(config.directory, record.run_id, record.finished.step)


def require_same_images(directory: RunDirectory, digests: dict[str, str]) -> None:
    if (directory / IMAGES).exists():
        pinning.refuse(pinning.changes(json.loads((directory / IMAGES).read_bytes()), digests))


def choose_checkpoint(manager: CheckpointManager, early_stopper: EarlyStopper) -> tuple[int | None, int | None]:
    """Return the steps of the checkpoint to resume from and of its snapshot. It uses up a new `early_stopper`."""
    checkpoint, snapshot = manager.latest_valid()
    _refuse_training_again(manager.directory, checkpoint)
    if checkpoint is not None:
        replay_metrics(manager.directory.checkpoint(checkpoint), History(checkpoint), early_stopper)
        _require_same_selection(manager, early_stopper, checkpoint)
    return checkpoint, snapshot


def check_start(config: WorkerConfig, record: RunRecord, checkpoint: int | None) -> None:
    """Check what the chosen start rests on: the evaluations before a checkpoint, or at step 0 a continued run."""
    if checkpoint:
        _require_same_scoring(config.manifest, config.directory.checkpoint(checkpoint))
    elif record.origin:
        origin.verify(config.manifest, record.origin)


def _refuse_training_again(directory: RunDirectory, checkpoint: int | None) -> None:
    """Refuse to take steps again that an export already has."""
    for name in filter(directory.has_export, EXPORTS):
        listed = read_export_record(directory / name)
        if checkpoint is None or (listed and checkpoint < listed.step):
            raise InputError(
                f"{directory / name} is finished, and its checkpoint is missing or damaged, so training cannot go on. "
                f"Undo the change to evaluation, restore the checkpoint, or {how_to_start_again()}"
            )


def _require_same_scoring(manifest: Manifest, checkpoint: Path) -> None:
    """Refuse to let early stopping compare figures that other scorers gave, or that were never taken."""
    if not (followed := scorers.followed_digests(manifest)):
        return
    for line in parse_metrics((checkpoint / METRICS).read_text(encoding="utf-8")):
        if isinstance(line, EvaluationRecord) and line.step and not scorers.are_among(followed, line.scorers):
            raise InputError(
                f"evaluation.earlyStopping follows {', '.join(followed)}, and step {line.step} was not scored with "
                "its present file and settings, evaluation.metricRows and evaluation.maxNewTokens. "
                f"Undo the change, or {how_to_start_again()}"
            )


def _require_same_selection(manager: CheckpointManager, early_stopper: EarlyStopper, step: int) -> None:
    """Refuse settings under which early stopping would have chosen a model that this run no longer has."""
    if missed := early_stopper.missed_evaluation(step):
        cause = f"evaluate step {missed}, which this run has passed"
    elif (best := early_stopper.best_step) and find_corruption(manager.directory, manager.run_id, best):
        cause = f"keep step {best}, of which this run has no checkpoint"
    else:
        return
    raise InputError(
        f"under this evaluation.earlyStopping and evaluation.every, a fresh run would {cause}. "
        f"Undo the change to them, or {how_to_start_again()}"
    )
