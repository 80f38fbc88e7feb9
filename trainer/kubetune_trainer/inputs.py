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
    return {name: manifest.locate(name) for name in sorted(matches)}


def model_folder(manifest: Manifest, name: str) -> Path | None:
    """The folder that a model's name means, or None where it is a Hub id."""
    return manifest.locate(name) if manifest.locate(name).is_dir() else None


def pin(manifest: Manifest, earlier: Inputs | None = None) -> Inputs:
    """Resolve each Hub revision, keeping the commits of an earlier start, and hash each local input."""
    from kubetune_trainer.hub import resolve_commit  # not needed to find that a run is already done

    earlier = earlier or Inputs()
    model = manifest.spec.model

    def commit_of(field: str, name: str, revision: str, known: str | None) -> str | None:
        if model_folder(manifest, name):
            if revision != "main":
                raise InputError(f"model.revision applies only to a Hub id, and {name} is a folder")
            return None
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"{field}: there is no folder {manifest.locate(name)}")
        return known or resolve_commit(field, name, revision)

    dataset_commits = dict(earlier.dataset_commits)
    for field, source in _all_sources(manifest):
        if source.path and not source_files(manifest, source.path):
            raise InputError(f"{field}.path: there is no file {manifest.locate(source.path)}")
        if source.dataset and (key := dataset_key(source)) not in dataset_commits:
            dataset_commits[key] = resolve_commit(f"{field}.dataset", source.dataset, source.revision, "dataset")

    model_commit = tokenizer_commit = commit_of("model.name", model.name, model.revision, earlier.model_commit)
    if model.tokenizer and model.tokenizer != model.name:
        tokenizer_commit = commit_of("model.tokenizer", model.tokenizer, "main", earlier.tokenizer_commit)
    return Inputs(
        model_commit=model_commit,
        tokenizer_commit=tokenizer_commit,
        dataset_commits=dataset_commits,
        fingerprints=fingerprints(manifest),
    )


def dataset_key(source: Source) -> str:
    return f"{source.dataset}@{source.revision}"


def local_paths(manifest: Manifest) -> list[Path]:
    return [*_model_folders(manifest).values(), *_data_files(manifest).values()]


def fingerprints(manifest: Manifest) -> dict[str, str]:
    """A hash of each local input that exists."""
    return model_fingerprints(manifest) | {name: _hash_data(path) for name, path in _data_files(manifest).items()}


def model_fingerprints(manifest: Manifest) -> dict[str, str]:
    return {name: _hash_model(folder) for name, folder in _model_folders(manifest).items()}


def refuse_changes(before: dict[str, str], now: dict[str, str]) -> None:
    if changed := sorted(name for name in before | now if before.get(name) != now.get(name)):
        raise InputError(
            f"{', '.join(changed)} changed since this run began. "
            "Put it back, give the new version another name, or start again with --overwrite"
        )


def _all_sources(manifest: Manifest) -> Iterator[tuple[str, Source]]:
    yield from sources(manifest, "train")
    yield from sources(manifest, "validation")


def _model_folders(manifest: Manifest) -> dict[str, Path]:
    names = (manifest.spec.model.name, manifest.spec.model.tokenizer)
    return {name: folder for name in names if name and (folder := model_folder(manifest, name))}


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


def _hash_model(folder: Path) -> str:
    """Weights are too large to read twice at every start, so a megabyte from each of eight places stands for them."""
    digest = hashlib.sha256()
    for file in sorted(file for file in folder.iterdir() if file.suffix in _MODEL_SUFFIXES and file.is_file()):
        size = file.stat().st_size
        digest.update(f"{file.name} {size}".encode())
        with file.open("rb") as content:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // 8)):
                content.seek(offset)
                digest.update(content.read(_SAMPLE_BYTES))
    return digest.hexdigest()
