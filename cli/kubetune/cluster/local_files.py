"""The files of this machine that a manifest names, and where each goes on the volume."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from kubetune.cluster.agent import Listing, describe, files_in
from kubetune_api.base import leaves
from kubetune_api.errors import InputError
from kubetune_api.inputs import all_sources, data_paths, metric_paths, model_names
from kubetune_api.manifest import Manifest
from kubetune_api.spec.cluster import WORKSPACE
from kubetune_api.spec.tasks import IMAGE_TASKS
from kubetune_trainer.data.readers.text_files import FilePosition, is_json_array, read_lines
from kubetune_trainer.inputs import origin
from kubetune_trainer.inputs.locations import OBJECT_STORES, LocalPath, matches
from kubetune_trainer.inputs.pinning import is_a_path

_UPLOADS = ".uploads"  # Hidden, so that no glob of another job matches what is in it.
_OUTSIDE = "outside"
_TEXT = re.compile(r"\.(jsonl?|ndjson|csv|tsv)(\.gz)?$", re.IGNORECASE)
_IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Upload:
    """Files that go into one folder, which is named after their content and so never changes."""

    files: dict[str, Path]
    """By their names in the folder."""
    hashed: dict[Path, tuple[int, str]] = field(default_factory=dict)
    """The files that have been read already. Jobs that are submitted together share it."""

    @cached_property
    def listing(self) -> Listing:
        try:
            self.hashed.update({path: describe(path) for path in self.files.values() if path not in self.hashed})
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from None
        return {name: self.hashed[path] for name, path in self.files.items()}

    @property
    def folder(self) -> str:
        return f"{_UPLOADS}/{hashlib.sha256(json.dumps(self.listing, sort_keys=True).encode()).hexdigest()[:16]}"


@dataclass
class LocalFiles:
    hashed: dict[Path, tuple[int, str]]
    uploads: dict[str, Upload] = field(default_factory=dict)
    """By their folders on the volume."""
    paths: dict[str, str] = field(default_factory=dict)
    """By field, the path or the FILE.py:FUNCTION that the job has in the cluster."""
    absent: dict[str, str] = field(default_factory=dict)
    """By field, a path on the volume that matches nothing here."""

    def add(self, manifest: Manifest, paths: dict[str, str], files: dict[str, Path]) -> None:
        upload = Upload(files, self.hashed)
        self.uploads[upload.folder] = upload
        written = dict(leaves(manifest.spec.to_dict()))
        for name, path in paths.items():
            function = written[name].removeprefix(path)
            self.paths[name] = f"{upload.folder}/{_in_an_upload(manifest, path)}{function}"


def find_local_files(manifest: Manifest, also: Iterable[str], hashed: dict[Path, tuple[int, str]]) -> LocalFiles:
    """Group the local inputs into uploads. The data shares one, since rows name images by relative paths.

    A metric's file has one to itself, so that an edit of it changes no path that defines the run.
    """
    found, models, data = LocalFiles(hashed), model_names(manifest.spec), data_paths(manifest.spec)
    config = manifest.spec.runtime.deepspeed.config
    encodings = {f"{name}.path": source.encoding for name, source in all_sources(manifest.spec)}
    local_data: dict[str, str] = {}
    data_files: dict[str, Path] = {}
    others = metric_paths(manifest.spec) | ({"runtime.deepspeed.config": config} if config else {})
    for name, path in (models | data | others).items():
        if path.startswith(OBJECT_STORES) or name == "model.fromJob" or _is_in_the_pod(manifest, path):
            continue
        if not (files := _matching(manifest, path)):
            if (name not in models or is_a_path(name, path)) and not path.startswith("/"):
                found.absent[name] = path
        elif name in data:
            local_data[name] = path
            data_files |= files
            if manifest.spec.task in IMAGE_TASKS and (encoding := encodings.get(name)):
                data_files |= {image: file for rows in files.items() for image, file in _images_of(*rows, encoding)}
        else:
            found.add(manifest, {name: path}, files)
    if (run := manifest.spec.training.continue_from) and not _is_in_the_pod(manifest, run):
        if manifest.locate(run).exists():
            files = {f"{_in_an_upload(manifest, run)}/{name}": file for name, file in origin.files(manifest).items()}
            found.add(manifest, {origin.FIELD: run}, files)
        elif not run.startswith("/"):
            found.absent[origin.FIELD] = run
    for path in also:
        if not (files := _matching(manifest, path)):
            raise InputError(f"--include: there is no file {manifest.locate(path)}")
        if not local_data:
            raise InputError("--include adds files beside the uploaded data, and the manifest names none that is here")
        data_files |= files
    if local_data:
        found.add(manifest, local_data, data_files)
    return found


def _is_in_the_pod(manifest: Manifest, path: str) -> bool:
    mounts = [WORKSPACE, *(mount.mount_path for mount in manifest.spec.cluster.volume_mounts)]
    return any(map(PurePosixPath(path).is_relative_to, mounts))


def _in_an_upload(manifest: Manifest, path: str) -> str:
    if path.startswith(("/", "~")) or ".." in PurePosixPath(path).parts:
        return _OUTSIDE + os.path.normpath(manifest.locate(path))
    return posixpath.normpath(path)


def _matching(manifest: Manifest, pattern: str) -> dict[str, Path]:
    return {
        posixpath.normpath(f"{_in_an_upload(manifest, match.name)}/{file.relative_to(match.path)}"): file
        for match in matches(manifest, pattern)
        if isinstance(match, LocalPath)
        for file in files_in(match.path)
    }


def _images_of(name: str, rows: Path, encoding: str) -> Iterator[tuple[str, Path]]:
    """Yield any cell that is the path of an image. Only the trainer can tell which columns hold images."""
    if not _TEXT.search(name):
        return
    file = LocalPath(name, rows)
    # An array may have all its rows on one line.
    lines = read_lines(file, FilePosition(), encoding, limited=not is_json_array(file, encoding))
    for cell in (cell for _, line in lines if _IMAGE_SUFFIX.search(line) for cell in _cells(line)):
        is_image = _IMAGE_SUFFIX.fullmatch(PurePosixPath(cell).suffix)
        if is_image and os.path.isfile(rows.parent / cell):  # noqa: PTH113 (pathlib's raises on a long name)
            remote = posixpath.normpath(posixpath.join(posixpath.dirname(name), cell))
            if remote.startswith(("/", "../")):
                raise InputError(f"{name} names the image {cell}. For a cluster, move it under the manifest's folder")
            yield remote, rows.parent / cell


def _cells(line: str) -> Iterator[str]:
    """Read as JSON and as a table."""
    for quoted in re.findall(r'"(?:[^"\\]|\\.)*"', line):
        with suppress(ValueError):
            yield json.loads(quoted)
    yield from (cell.strip() for cell in re.split(r'[",;\t|]', line))
