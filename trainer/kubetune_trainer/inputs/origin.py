"""Finds and checks the checkpoint that training.continueFrom starts from. It never imports torch."""

import json
from pathlib import Path
from typing import Any

from kubetune_api.base import leaves
from kubetune_api.errors import InputError
from kubetune_api.identity import digest
from kubetune_api.inputs import model_names
from kubetune_api.manifest import Manifest
from kubetune_api.records import HashedFile, Origin, RunRecord
from kubetune_api.spec import Spec
from kubetune_trainer.storage.metadata import find_corruption, read_checkpoint_metadata
from kubetune_trainer.storage.rundir import JOB, METRICS, RECORD, RESULT, RunDirectory, how_to_start_again

FIELD = "training.continueFrom"

_MAY_DIFFER = ("model.dtype", "model.trustRemoteCode", "adapter.dropout", "adapter.loraPlusRatio")
_ADALORA_SCHEDULE = ("adapter.adaloraWarmupSteps", "adapter.adaloraFinalSteps", "adapter.adaloraEvery")


def directory_of(manifest: Manifest) -> RunDirectory:
    assert manifest.spec.training.continue_from
    return RunDirectory(manifest.locate(manifest.spec.training.continue_from))


def finished_record(manifest: Manifest) -> RunRecord:
    """Read the earlier run's record. It must have finished, and still have the checkpoint of its exported step."""
    directory = directory_of(manifest)
    try:
        record = directory.require_record()
    except InputError as error:
        raise InputError(f"{FIELD}: {error}") from None
    if record.finished is None:
        raise InputError(
            f"{FIELD}: the run in {directory.root} has not finished. Run its manifest to the end first, or "
            "write its last checkpoint with `kubetune export` and start from that as model.name"
        )
    if read_checkpoint_metadata(directory, record.finished.step) is None:
        raise InputError(
            f"{FIELD}: {directory.checkpoint(record.finished.step)} is missing, as in a fetched or pruned run. "
            "model.name or adapter.from can start from its export, with a new optimizer state"
        )
    return record


def pin(manifest: Manifest, record: RunRecord) -> Origin:
    assert record.finished
    directory = directory_of(manifest)
    metadata, relora = read_checkpoint_metadata(directory, record.finished.step), _spec_of(directory).relora
    assert metadata
    before = record.origin.merges if record.origin else 0
    return Origin(
        run_id=record.run_id,
        step=metadata.step,
        digest=digest(json.dumps(sorted(item for item in metadata.files.items() if item[0] != METRICS))),
        snapshot=metadata.snapshot,
        merges=before + ((metadata.snapshot or 0) // relora.every if relora else 0),
        labels=list(record.labels) if record.labels else None,
    )


def require_same_parameters(manifest: Manifest, record: RunRecord, model_files: dict[str, HashedFile]) -> None:
    """Refuse settings under which the earlier run's weights and optimizer state would mean something else."""
    directory = directory_of(manifest)
    theirs, ours = _parameters(_spec_of(directory)), _parameters(manifest.spec)
    for field, name in model_names(manifest.spec).items():  # A local model is known by its files, wherever they are.
        old, new = _files_of(theirs.get(field), record.model_files), _files_of(name, model_files)
        if old and new:
            theirs[field], ours[field] = (name, name) if old == new else ("other files", name)
    if differing := sorted(name for name in theirs | ours if theirs.get(name) != ours.get(name)):
        shown = "; ".join(f"{name} is {ours.get(name)}, and was {theirs.get(name)}" for name in differing[:5])
        raise InputError(
            f"{FIELD}: the model, the adapter and the optimizer must be those of {directory.root}: {shown}"
        )


def verify(manifest: Manifest, origin: Origin) -> None:
    """Check the files that a start at step 0 reads. No later start reads any."""
    directory = directory_of(manifest)
    if pin(manifest, finished_record(manifest)) != origin:
        raise InputError(
            f"{FIELD}: {directory.root} changed since this run began. Undo that, or {how_to_start_again()}"
        )
    if damage := find_corruption(directory, origin.run_id, origin.step):
        raise InputError(f"{FIELD}: {directory.checkpoint(origin.step)} is damaged: {damage}")


def files(manifest: Manifest) -> dict[str, Path]:
    """List what another machine needs of the earlier run, by path in its directory."""
    directory, origin = directory_of(manifest), pin(manifest, finished_record(manifest))
    folders = [
        directory.checkpoint(origin.step),
        *([] if origin.snapshot is None else [directory.snapshot(origin.snapshot)]),
    ]
    found = [directory / name for name in (RECORD, JOB, RESULT, METRICS)] + [p for f in folders for p in f.rglob("*")]
    return {str(path.relative_to(directory.root)): path for path in found if path.is_file()}


def _spec_of(directory: RunDirectory) -> Spec:
    try:
        return directory.manifest().spec
    except InputError as error:
        raise InputError(f"{FIELD}: {error}") from None


def _parameters(spec: Spec) -> dict[str, Any]:
    """Return the settings that decide which tensors there are, and what they mean."""
    resolved = spec.resolved()
    values = dict(leaves({section: resolved[section] for section in ("model", "adapter")}))
    values["training.optimizer"] = spec.training.optimizer
    values["task"] = "classify" if spec.task == "classify" else "one that generates"
    values["data.template"] = "chatml" if spec.data.template == "chatml" else "one that adds no tokens"
    if spec.adapter_type == "mora":
        values["relora.moraTypes"] = spec.relora.mora_types if spec.relora else None
    if values["model.tokenizer"] == spec.model.name:
        del values["model.tokenizer"]
    return {name: value for name, value in values.items() if name not in (*_MAY_DIFFER, *_ADALORA_SCHEDULE)}


def _files_of(name: str | None, hashed: dict[str, HashedFile]) -> dict[str, str]:
    """Return the checksums of a local model's files, by their names in its folder."""
    if name in hashed:
        return {"": hashed[name].sha256}
    parts = ((*path.rpartition("/"), file.sha256) for path, file in hashed.items())
    return {file_name: sha256 for folder, _, file_name, sha256 in parts if folder == name}
