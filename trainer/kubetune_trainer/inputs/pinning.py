"""Finds the model and the data that a manifest names, and pins them for the life of the run."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from kubetune_api.errors import InputError
from kubetune_api.inputs import all_sources, data_paths, metric_paths, model_names
from kubetune_api.manifest import Manifest
from kubetune_api.records import HashedFile, Inputs, RunRecord
from kubetune_api.spec.data import Source
from kubetune_api.spec.model import PRESETS
from kubetune_trainer.inputs import origin, upstream
from kubetune_trainer.inputs.image_files import current_digest
from kubetune_trainer.inputs.locations import OBJECT_STORES, LocalPath, is_documentation, matches, samples
from kubetune_trainer.storage.checksums import hash_files
from kubetune_trainer.storage.rundir import (
    EXPORT_RECORD,
    IMAGES,
    RECORD,
    RunDirectory,
    how_to_start_again,
    read_export_record,
)

_MODEL_SUFFIXES = {".json", ".safetensors", ".bin", ".model", ".jinja"}
_TOKENIZER_FILES = {"merges.txt", "vocab.txt"}
_MOST_NAMED = 5
_MODEL_COMMITS = ("model_commit", "tokenizer_commit", "adapter_commit", "vision_encoder_commit")
_CONTINUED = ("origin", "untrained_tokens", "reaches_experts")  # They decide which tensors a checkpoint holds.


def on_disk(manifest: Manifest, name: str) -> Path | None:
    """Return the path that the name of a model, a tokenizer or an adapter means, or None if it is a Hub id."""
    return manifest.locate(name) if manifest.locate(name).exists() else None


def pin(manifest: Manifest, earlier: Inputs | None = None) -> Inputs:
    """Resolve each Hub revision, keeping the commits of an earlier start, and fingerprint every other input."""
    from kubetune_trainer.inputs.hub import resolve_commit  # not needed to find that a run is already done

    if earlier is None:
        upstream.require_success(manifest)
    upstream.require_same_export(manifest)
    require_local(manifest)
    earlier = earlier or Inputs()
    if manifest.spec.training.continue_from and not earlier.origin:
        earlier = _inherited(manifest, earlier)
    model, adapter, teacher = manifest.spec.model, manifest.spec.adapter.from_, manifest.spec.teacher
    for field, path in _file_paths(manifest).items():
        if path.startswith(OBJECT_STORES) and not matches(manifest, path):
            raise InputError(f"{field}: there is no object {path}")

    def commit_of(field: str, name: str, revision: str, known: str | None) -> str | None:
        return None if on_disk(manifest, name) or name in PRESETS else known or resolve_commit(field, name, revision)

    dataset_commits = dict(earlier.dataset_commits)
    for field, source in all_sources(manifest.spec):
        if source.dataset and (key := dataset_key(source)) not in dataset_commits:
            dataset_commits[key] = resolve_commit(f"{field}.dataset", source.dataset, source.revision, "dataset")

    model_commit = tokenizer_commit = commit_of("model.name", model.name, model.revision, earlier.model_commit)
    if model.tokenizer and model.tokenizer != model.name:
        tokenizer_commit = commit_of("model.tokenizer", model.tokenizer, "main", earlier.tokenizer_commit)
    return Inputs(
        model_commit=model_commit,
        tokenizer_commit=tokenizer_commit,
        adapter_commit=adapter and commit_of("adapter.from", adapter, "main", earlier.adapter_commit),
        vision_encoder_commit=model.vision_encoder
        and commit_of("model.visionEncoder", model.vision_encoder, "main", earlier.vision_encoder_commit),
        teacher_commit=teacher and commit_of("teacher.name", teacher.name, teacher.revision, earlier.teacher_commit),
        dataset_commits=dataset_commits,
        fingerprints=fingerprints(manifest),
        **({name: getattr(earlier, name) for name in _CONTINUED} if earlier.origin else {}),
    )


def _inherited(manifest: Manifest, own: Inputs) -> Inputs:
    """Pin the run that training.continueFrom names, and with it the model that it stood on."""
    record = origin.finished_record(manifest)
    origin.require_same_parameters(manifest, record, hash_models(manifest, record))
    inherited = {name: getattr(record, name) for name in (*_CONTINUED, *_MODEL_COMMITS)}
    return own.model_copy(update=inherited | {"origin": origin.pin(manifest, record)})


def require_local(manifest: Manifest) -> None:
    """Refuse a missing input that can only be a path."""
    for field, name in (names := model_names(manifest.spec)).items():
        if is_a_path(field, name) and not on_disk(manifest, name):
            raise InputError(f"{field}: there is no folder or file {manifest.locate(name)}")
    for field, model in (("model", manifest.spec.model), ("teacher", manifest.spec.teacher)):
        if (
            model
            and f"{field}.name" in names
            and model.revision != "main"
            and (on_disk(manifest, model.name) or model.name in PRESETS)
        ):
            raise InputError(f"{field}.revision applies only to a Hub id, which {model.name} is not")
    for field, path in _file_paths(manifest).items():
        if not path.startswith(OBJECT_STORES) and not matches(manifest, path):
            raise InputError(f"{field}: there is no file {manifest.locate(path)}")


def is_a_path(field: str, name: str) -> bool:
    """Whether the name of a model cannot be a Hub id."""
    return field == "model.weights" or name.startswith((".", "/", "~")) or name.count("/") > 1


def require_same_model(manifest: Manifest, earlier: RunRecord) -> None:
    """Refuse a change to what an export is made from. A folder that is gone must not be taken for a Hub model."""
    upstream.require_same_export(manifest)
    manifest = replace(manifest, spec=manifest.spec.model_copy(update={"teacher": None}))
    now = _model_fingerprints(manifest)
    if template := manifest.spec.data.chat_template:
        now |= {file.name: file.fingerprint() for file in matches(manifest, template)}
    names = [*model_names(manifest.spec).values(), template]
    before = {name: old for name, old in earlier.fingerprints.items() if name in names}
    files = {name: old for name, old in earlier.model_files.items() if {name, name.rpartition("/")[0]} & {*names}}
    earlier = earlier.model_copy(update={"model_files": files})
    if found := changes(before, now) or model_changes(earlier, hash_models(manifest, earlier)):
        raise InputError(f"{found}. An export is made from it, so put it back")


def dataset_key(source: Source) -> str:
    return f"{source.dataset}@{source.revision}"


def local_paths(manifest: Manifest) -> list[Path]:
    files = [
        file
        for path in _file_paths(manifest).values()
        if not path.startswith(OBJECT_STORES)
        for file in matches(manifest, path)
    ]
    continued = [origin.directory_of(manifest) / RECORD] if manifest.spec.training.continue_from else []
    return [*_model_paths(manifest).values(), *(file.path for file in files if isinstance(file, LocalPath)), *continued]


def fingerprints(manifest: Manifest) -> dict[str, str]:
    """Hash each input that defines the run, exists and is not on the Hub. A file that is only streamed is sampled."""
    streamed = ("data.train[",) if manifest.spec.data.streaming else ()
    files = [(file, field) for field, path in data_paths(manifest.spec).items() for file in matches(manifest, path)]
    sampled = {file: field.startswith(streamed) for file, field in files}  # The training sources come first.
    return _model_fingerprints(manifest) | {file.name: file.fingerprint(sampled[file]) for file in sampled}


def _model_fingerprints(manifest: Manifest) -> dict[str, str]:
    return {name: _hash_model(path) for name, path in _model_paths(manifest).items()}


def hash_models(manifest: Manifest, earlier: RunRecord | None) -> dict[str, HashedFile]:
    """Hash each file of a local model whole. One that is untouched since an earlier start is not read again."""
    files: dict[str, Path] = {}
    for name, path in _model_paths(manifest).items():
        inside = filter(_defines_a_model, sorted(path.iterdir())) if path.is_dir() else ()
        files |= {name: path} if path.is_file() else {f"{name}/{file.name}": file for file in inside}
    return hash_files(files, earlier.model_files if earlier else {})


def changes(before: dict[str, str], now: dict[str, str]) -> str | None:
    """Say which inputs differ, if any do. Release 0.1.0 took a README under a glob for data."""
    differing = sorted(name for name in before | now if before.get(name) != now.get(name))
    changed = [name for name in differing if name in before and (name in now or not is_documentation(name))]
    added = [name for name in differing if name not in before]
    if not (names := changed or added):
        return None
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    what = "changed, or went missing," if changed else "appeared"
    return f"{', '.join(names[:_MOST_NAMED])}{more} {what} since this run began"


def model_changes(earlier: RunRecord, now: dict[str, HashedFile]) -> str | None:
    """Say which files of a local model differ. A run of release 0.1.0 has no hashes until it is resumed."""
    before, after = ({name: file.sha256 for name, file in files.items()} for files in (earlier.model_files, now))
    return changes(before, after) if before else None


def changes_in_what_is_left(directory: RunDirectory, manifest: Manifest, record: RunRecord) -> str | None:
    """Say which inputs of a finished run differ. Whatever a field names may be gone as a whole, but not in part."""
    now, paths = fingerprints(manifest), data_paths(manifest.spec).values()
    named = {*paths, *model_names(manifest.spec).values()}
    globs_match = any(path not in now and matches(manifest, path) for path in paths)
    before = {
        name: old for name, old in record.fingerprints.items() if name in now or (globs_match and name not in named)
    }
    models = hash_models(manifest, record)
    left = record.model_copy(update={"model_files": {n: f for n, f in record.model_files.items() if n in models}})
    return model_changes(left, models) or changes(before, now) or _image_changes(directory, manifest)


def refuse(found: str | None, advice: str = "") -> None:
    """Raise the error for inputs that have changed, if any have."""
    if found:
        raise InputError(f"{found}. Undo that, or {how_to_start_again()}{advice}")


def _image_changes(directory: RunDirectory, manifest: Manifest) -> str | None:
    if not (directory / IMAGES).exists():
        return None
    before = json.loads((directory / IMAGES).read_bytes())
    return changes(before, {name: current_digest(manifest, name) or old for name, old in before.items()})


def _file_paths(manifest: Manifest) -> dict[str, str]:
    return data_paths(manifest.spec) | metric_paths(manifest.spec)


def _defines_a_model(file: Path) -> bool:
    is_read = file.suffix in (*_MODEL_SUFFIXES, ".py") or file.name in _TOKENIZER_FILES
    return file.is_file() and is_read and not _lists_an_export(file)


def _lists_an_export(file: Path) -> bool:
    """Whether it is kubetune's export.json, which changes with the model card."""
    return file.name == EXPORT_RECORD and bool((record := read_export_record(file.parent)) and record.run_id)


def _model_paths(manifest: Manifest) -> dict[str, Path]:
    return {name: path for name in model_names(manifest.spec).values() if (path := on_disk(manifest, name))}


def _hash_model(path: Path) -> str:
    digest = hashlib.sha256()
    files = [file for file in path.iterdir() if file.suffix in _MODEL_SUFFIXES] if path.is_dir() else [path]
    for file in sorted(file for file in files if file.is_file() and not _lists_an_export(file)):
        size = file.stat().st_size
        with file.open("rb") as content:
            digest.update(f"{file.name} {size}".encode() + samples(content, size))
    return digest.hexdigest()
