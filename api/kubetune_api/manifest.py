"""Reads a manifest as kubectl does, so that one file means the same on a laptop and in a cluster."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kubetune_api.errors import InputError
from kubetune_api.job import API_VERSION, BASE_DIR_ANNOTATION, KIND, FineTuneJob
from kubetune_api.kubectl_yaml import Dumper, Loader
from kubetune_api.overrides import apply_override
from kubetune_api.problems import MIGRATING, describe
from kubetune_api.spec import Spec
from kubetune_api.upstream import RUN_ANNOTATION

MAX_BYTES = 2**20


@dataclass(frozen=True)
class Manifest:
    """A job, and the folder from which its relative paths start."""

    name: str
    spec: Spec
    base_dir: Path
    upstream: Path | None = None
    """The run directory whose export model.fromJob names, once that has been looked up."""

    def locate(self, path: str) -> Path:
        if self.upstream and self.spec.model.from_job and path == self.spec.model.name:
            return self.upstream / "model"
        return self.base_dir / os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises on an unknown user)

    def to_yaml(self) -> str:
        """Write the manifest with every default resolved. Wherever it is saved, it defines the same run."""
        spec = self.spec.resolved()
        if self.spec.model.from_job and spec["model"]["tokenizer"] == self.spec.model.name:
            del spec["model"]["tokenizer"]  # That name is no path, and would be wrong under another revision.
        # A literal value may be a secret, and run files are shared.
        spec["cluster"]["env"] = [entry for entry in spec["cluster"]["env"] if "value" not in entry]
        folders = {BASE_DIR_ANNOTATION: self.base_dir, RUN_ANNOTATION: self.upstream}
        metadata = {"name": self.name, "annotations": {key: str(path) for key, path in folders.items() if path}}
        job = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
        return yaml.dump(job, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def load_manifest(path: Path, overrides: Iterable[str] = ()) -> Manifest:
    """Read the one FineTuneJob in a file. An override is `field=value`, such as `training.maxSteps=5`."""
    jobs, _ = read_documents(path, overrides)
    if len(jobs) > 1:
        raise InputError(f"{path}: expected one {KIND}, found {len(jobs)}")
    return manifest_of(path, jobs[0])


def read_documents(path: Path, overrides: Iterable[str] = ()) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Read the objects in a file as they are written: the jobs, each with the overrides, and any others."""
    documents = _read(path)
    jobs = documents if len(documents) == 1 else [document for document in documents if document.get("kind") == KIND]
    if not jobs:
        raise InputError(f"{path}: expected one {KIND}, found 0")
    if not jobs[0].keys() & {"apiVersion", "kind", "spec"}:
        raise InputError(f"{path}: this is no {KIND}. docs/quickstart.md shows one, and {MIGRATING}")
    for override in overrides:
        for job in jobs:
            apply_override(job, override)
    return jobs, [document for document in documents if not any(document is job for job in jobs)]


def manifest_of(path: Path, document: dict[str, Any]) -> Manifest:
    try:
        job = parse_job(document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    name, annotations = job.metadata.name, job.metadata.annotations or {}
    if job.spec.model.from_job == name:
        raise InputError(f"{path}: spec.model.fromJob: {name} is this job itself, which forms a cycle")
    base_dir = (path.absolute().parent / annotations.get(BASE_DIR_ANNOTATION, "")).resolve()
    upstream = annotations.get(RUN_ANNOTATION) if job.spec.model.from_job else None
    return Manifest(name, job.spec, base_dir, base_dir / upstream if upstream else None)


def parse_job(document: Any) -> FineTuneJob:
    """Validate a job. The error names each wrong field."""
    try:
        return FineTuneJob.model_validate(document)
    except ValidationError as error:
        raise InputError("\n".join(map(describe, error.errors()))) from None


def _read(path: Path) -> list[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: a manifest may have at most {MAX_BYTES:,} bytes")
        return [document for document in yaml.load_all(content, Loader) if isinstance(document, dict)]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not YAML: {error}") from None
