"""Decides what is left to do for a run: training, only the export, or nothing."""

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Finished, Result, RunRecord
from kubetune_api.runid import run_id, step_selection
from kubetune_api.spec import Spec
from kubetune_trainer.inputs import pinning, scorers, upstream
from kubetune_trainer.storage import exports, metadata
from kubetune_trainer.storage.rundir import ADAPTER, EXPORTS, MODEL, RunDirectory, read_export_record


def finished_run(directory: RunDirectory, manifest: Manifest) -> RunRecord | None:
    """Return the run's record, if it has ended on the step, and with the figures, of a fresh run of this manifest."""
    record = directory.record()
    if record is None or record.run_id != run_id(manifest.spec) or record.finished is None:
        return None
    if record.finished.selection != step_selection(manifest.spec):
        return None
    wanted, logged = scorers.scorer_digests(manifest), record.finished.scorers
    can_evaluate = record.finished.step in directory.checkpoint_steps()
    if not scorers.are_among(wanted, logged) or (logged.keys() - wanted.keys() and can_evaluate):
        return None  # It resumes at its last step, and evaluates again.
    has_exports = any(map(directory.has_export, EXPORTS))
    if not has_exports and metadata.find_corruption(directory, record.run_id, record.finished.step):
        return None  # Nothing is left of its end.
    if changes := pinning.changes_in_what_is_left(directory, manifest, record):
        upstream.require_same_export(manifest)  # Starting again would not help there.
        pinning.refuse(changes)
    return record


def existing_result(directory: RunDirectory, manifest: Manifest, finished: Finished) -> Result | None:
    """Return the earlier success, if there is nothing to export, and no requirement or destination to check."""
    spec, result = manifest.spec, directory.result()
    if result is None or result.outcome != "Succeeded":
        return None
    if spec.evaluation.require or spec.export.uri or spec.export.hub_repo:
        return None
    if result.exports.keys() != {*wanted_exports(spec)} or outdated_exports(directory, spec, finished):
        return None
    try:
        directory.manifest()
    except InputError:
        return None  # job.yaml must be written again.
    folders = {name: str(directory / name) for name in result.exports}
    return result.with_nothing_trained().model_copy(update={"exports": folders})


def wanted_exports(spec: Spec) -> list[str]:
    """List the folders to write, in order: merging consumes the model."""
    wanted = {ADAPTER: spec.export.adapter and spec.adapter_type != "none", MODEL: spec.export.merged}
    return [name for name in wanted if wanted[name]]


def outdated_exports(directory: RunDirectory, spec: Spec, finished: Finished) -> dict[str, str]:
    """Say why each folder is not what a fresh run would leave. An unwanted one may stay if its step is right."""
    faults = {}
    for name in EXPORTS:
        listed, is_wanted = read_export_record(directory / name), name in wanted_exports(spec)
        if not directory.has_export(name):
            fault = "is missing" if is_wanted else None
        elif (listed.step != finished.step) if listed else (finished.unlisted_dtype is None):
            fault = "is of another step" if listed else "has no export.json"
        elif not is_wanted:
            fault = None
        elif name == MODEL and (listed.dtype if listed else finished.unlisted_dtype) != spec.export.dtype:
            fault = "has another export.dtype"
        elif name == MODEL and listed and (listed.scorers or {}) != finished.scorers:
            fault = "has a card with other metrics"
        else:
            fault = (damage := exports.find_corruption(directory / name)) and f"is damaged ({damage})"
        if fault:
            faults[name] = fault
    return faults


def current_export(directory: RunDirectory) -> str | None:
    """Name the folder that holds the run's model, unless training has gone on since it was written."""
    finished = directory.require_record().finished
    for name in filter(directory.has_export, EXPORTS):
        listed = read_export_record(directory / name)
        if not directory.checkpoint_steps() or (finished and (listed is None or listed.step == finished.step)):
            return name
    return None
