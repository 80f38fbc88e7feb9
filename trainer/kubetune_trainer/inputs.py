"""Finds the model and the data that a manifest names, and pins them for the life of the run."""

import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_api.spec.data import Source
from kubetune_api.spec.model import PRESETS
from kubetune_trainer.storage.staging import ATTEMPTS

_MODEL_SUFFIXES = {".json", ".safetensors", ".bin", ".model", ".jinja"}
_SAMPLE_BYTES = 2**20


def sources(manifest: Manifest, split: str) -> Iterator[tuple[str, Source]]:
    """The sources of a split, each with the name of its field."""
    for index, source in enumerate(getattr(manifest.spec.data, split)):
        yield f"data.{split}[{index}]", source


def source_files(manifest: Manifest, path: str) -> dict[str, Path]:
    """What a path or a glob matches, in name order, by the name under which it is reported."""
    if manifest.locate(path).exists():
        return {path: manifest.locate(path)}
    matches = glob.glob(os.path.expanduser(path), root_dir=manifest.base_dir, recursive=True)  # noqa: PTH111, PTH207
    files = {name: manifest.locate(name) for name in sorted(matches)}
    # A wide glob must not take a run's own metrics.jsonl for data.
    return {name: file for name, file in files.items() if not any((top / ATTEMPTS).is_dir() for top in file.parents)}


def on_disk(manifest: Manifest, name: str) -> Path | None:
    """The folder or file that the name of a model, a tokenizer or an adapter means, or None where it is a Hub id."""
    return manifest.locate(name) if manifest.locate(name).exists() else None


def pin(manifest: Manifest, earlier: Inputs | None = None) -> Inputs:
    """Resolve each Hub revision, keeping the commits of an earlier start, and hash each local input."""
    from kubetune_trainer.hub import resolve_commit  # not needed to find that a run is already done

    require_local(manifest)
    earlier = earlier or Inputs()
    model, adapter = manifest.spec.model, manifest.spec.adapter.from_

    def commit_of(field: str, name: str, revision: str, known: str | None) -> str | None:
        return None if on_disk(manifest, name) or name in PRESETS else known or resolve_commit(field, name, revision)

    dataset_commits = dict(earlier.dataset_commits)
    for field, source in _all_sources(manifest):
        if source.dataset and (key := dataset_key(source)) not in dataset_commits:
            dataset_commits[key] = resolve_commit(f"{field}.dataset", source.dataset, source.revision, "dataset")

    model_commit = tokenizer_commit = commit_of("model.name", model.name, model.revision, earlier.model_commit)
    if model.tokenizer and model.tokenizer != model.name:
        tokenizer_commit = commit_of("model.tokenizer", model.tokenizer, "main", earlier.tokenizer_commit)
    return Inputs(
        model_commit=model_commit,
        tokenizer_commit=tokenizer_commit,
        adapter_commit=adapter and commit_of("adapter.from", adapter, "main", earlier.adapter_commit),
        dataset_commits=dataset_commits,
        fingerprints=fingerprints(manifest),
    )


def require_local(manifest: Manifest) -> None:
    """Whatever can only be a path must be there."""
    for field, name in _model_names(manifest).items():
        is_path = field == "model.weights" or name.startswith((".", "/", "~")) or name.count("/") > 1
        if is_path and not on_disk(manifest, name):
            raise InputError(f"{field}: there is no folder or file {manifest.locate(name)}")
    model = manifest.spec.model
    if model.revision != "main" and (on_disk(manifest, model.name) or model.name in PRESETS):
        raise InputError(f"model.revision applies only to a Hub id, which {model.name} is not")
    for field, source in _all_sources(manifest):
        if source.path and not source_files(manifest, source.path):
            raise InputError(f"{field}.path: there is no file {manifest.locate(source.path)}")


def require_same_model(manifest: Manifest, earlier: Inputs) -> None:
    """A folder that is gone must not be taken for the Hub model of the same name."""
    names = _model_names(manifest).values()
    refuse_changes({n: old for n, old in earlier.fingerprints.items() if n in names}, _model_fingerprints(manifest))


def dataset_key(source: Source) -> str:
    return f"{source.dataset}@{source.revision}"


def local_paths(manifest: Manifest) -> list[Path]:
    return [*_model_paths(manifest).values(), *_data_files(manifest).values()]


def fingerprints(manifest: Manifest) -> dict[str, str]:
    """A hash of each local input that exists."""
    return _model_fingerprints(manifest) | {name: _hash_data(path) for name, path in _data_files(manifest).items()}


def _model_fingerprints(manifest: Manifest) -> dict[str, str]:
    return {name: _hash_model(path) for name, path in _model_paths(manifest).items()}


def refuse_changes(before: dict[str, str], now: dict[str, str]) -> None:
    if changed := sorted(name for name in before | now if before.get(name) != now.get(name)):
        raise InputError(
            f"{', '.join(changed)} changed, or went missing, since this run began. "
            "Put it back, give the new version another name, or start again with --overwrite"
        )


def _all_sources(manifest: Manifest) -> Iterator[tuple[str, Source]]:
    yield from sources(manifest, "train")
    yield from sources(manifest, "validation")


def _model_names(manifest: Manifest) -> dict[str, str]:
    model = manifest.spec.model
    names = {"model.name": model.name, "model.tokenizer": model.tokenizer, "model.weights": model.weights}
    return {field: name for field, name in (names | {"adapter.from": manifest.spec.adapter.from_}).items() if name}


def _model_paths(manifest: Manifest) -> dict[str, Path]:
    return {name: path for name in _model_names(manifest).values() if (path := on_disk(manifest, name))}


def _data_files(manifest: Manifest) -> dict[str, Path]:
    paths = (source.path for _, source in _all_sources(manifest) if source.path)
    return {name: file for path in paths for name, file in source_files(manifest, path).items()}


def _hash_data(path: Path) -> str:
    digest = hashlib.sha256()
    # datasets leaves cache files in a folder that it has loaded.
    for file in sorted(path.glob("data-*.arrow")) if path.is_dir() else [path]:
        try:
            with file.open("rb") as content:
                hashlib.file_digest(content, lambda: digest)
        except PermissionError as error:
            raise InputError(f"{file}: {error.strerror}") from None
    return digest.hexdigest()


def _hash_model(path: Path) -> str:
    """Weights are too large to read twice at every start, so a megabyte from each of eight places stands for them."""
    digest = hashlib.sha256()
    files = [file for file in path.iterdir() if file.suffix in _MODEL_SUFFIXES] if path.is_dir() else [path]
    for file in sorted(filter(Path.is_file, files)):
        size = file.stat().st_size
        digest.update(f"{file.name} {size}".encode())
        with file.open("rb") as content:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // 8)):
                content.seek(offset)
                digest.update(content.read(_SAMPLE_BYTES))
    return digest.hexdigest()
