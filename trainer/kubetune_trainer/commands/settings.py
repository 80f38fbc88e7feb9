"""The settings under which a command reads rows and runs a model: those of the model's job, if known, and --set."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from kubetune_api.base import Section
from kubetune_api.errors import InputError
from kubetune_api.kubectl_yaml import Loader
from kubetune_api.manifest import Manifest
from kubetune_api.overrides import apply_override, path_of
from kubetune_api.problems import describe
from kubetune_api.records import Inputs
from kubetune_api.spec import Spec
from kubetune_api.spec.data import DataSpec, Source
from kubetune_api.spec.model import ModelSpec
from kubetune_api.spec.running import EvaluationSpec
from kubetune_trainer.inputs.hub import resolve_commit
from kubetune_trainer.inputs.locations import OBJECT_STORES, matches
from kubetune_trainer.inputs.pinning import dataset_key

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Section)

PROMPT_FIELDS = (
    *("model.revision", "model.dtype", "model.trustRemoteCode", "model.imageProcessor"),
    *("data.template", "data.chatTemplate", "data.chatTemplateKwargs"),
)
ROW_FIELDS = (*PROMPT_FIELDS, "data.columns", "data.transform", "data.instruction", "data.maxLength")

_NO_JOB = {"model": {"name": "model"}, "data": {"train": [{"path": "rows"}]}}


class Overrides:
    """The --set options of a command that trains nothing, and so takes only some fields."""

    def __init__(self, given: Sequence[str], allowed: Sequence[str]) -> None:
        self._given, self.fields = given, set[str]()
        for override in given:
            name = override.partition("=")[0]
            field = ".".join(path_of(name)[:2])
            if field not in allowed:
                raise InputError(f"--set {name}: this command takes only {', '.join(allowed)}")
            self.fields.add(field)

    @property
    def revision(self) -> str:
        given = [override for override in self._given if override.removeprefix("spec.").startswith("model.revision=")]
        return Overrides(given, ["model.revision"]).applied_to(None).spec.model.revision

    def applied_to(self, job: Manifest | None) -> Manifest:
        """Return the job without all that its export already holds, such as its adapter and its chat template."""
        job = job or Manifest("model", Spec.model_validate(_NO_JOB), Path.cwd())
        kept = job.spec.model.model_dump(include={"trust_remote_code", "image_processor"})
        data = job.spec.data.model_dump(exclude={"template", "chat_template", "chat_template_kwargs"})
        if "data.instruction" in self.fields:
            del data["instructionFile"]
        sections = {"model": {"name": "model"} | kept, "data": data, "evaluation": job.spec.evaluation.to_dict()}
        for override in self._given:
            apply_override({"spec": sections}, override)
        kinds: dict[str, type[Section]] = {"model": ModelSpec, "data": DataSpec, "evaluation": EvaluationSpec}
        checked: dict[str, Any] = {name: validated(kinds[name], sections[name], f"--set {name}.") for name in kinds}
        own = {name: getattr(job.spec, name) for name in ("task", "training", "rewards", "sampling")}
        own["training"] = job.spec.training.model_copy(update={"continue_from": None})
        return Manifest(job.name, Spec.model_construct(**own, **checked), job.base_dir)


def validated(kind: type[S], values: object, context: str) -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(context + describe(problem) for problem in error.errors())) from None


def with_fields(manifest: Manifest, section: str | None = None, **values: Any) -> Manifest:
    """Change fields of the spec, or of one of its sections, with no validation."""
    if section:
        values = {section: getattr(manifest.spec, section).model_copy(update=values)}
    return replace(manifest, spec=manifest.spec.model_copy(update=values))


def from_here(manifest: Manifest, path: str) -> str:
    """Return a path of the command line as the manifest would write it."""
    if path.startswith((*OBJECT_STORES, "~")) or manifest.base_dir.resolve() == Path.cwd():
        return path
    return os.path.abspath(path)  # noqa: PTH100 (pathlib's keeps each "..")


def read_source(manifest: Manifest, given: str, argument: str) -> Source:
    """Read a path, or a source as a manifest writes one: `{path: rows.csv, encoding: cp1252}`."""
    try:
        values = yaml.load(given, Loader) if given.startswith("{") else {"path": given}
    except yaml.YAMLError as error:
        raise InputError(f"{argument}: not YAML: {getattr(error, 'problem', error)}") from None
    source = validated(Source, values, f"{argument}: ")
    if source.ratio != 1:
        raise InputError(f"{argument}: ratio applies only to training")
    if transform := manifest.spec.data.transform:
        log.info("Rows go through %s. If they are already in shape, add --set data.transform=null", transform)
    paths = {key: from_here(manifest, path) for key in ("path", "source", "target") if (path := getattr(source, key))}
    return source.model_copy(update=paths)


def pin_sources(manifest: Manifest, sources: dict[str, Source], earlier: Inputs, hashed: bool = True) -> Inputs:
    """Find each source, which is keyed by the name that an error gives it. A dataset keeps its earlier commit."""
    commits, fingerprints = dict(earlier.dataset_commits), dict[str, str]()
    for field, source in sources.items():
        if source.dataset and (key := dataset_key(source)) not in commits:
            commits[key] = resolve_commit(field, source.dataset, source.revision, "dataset")
        for path in source.paths:
            if not (files := matches(manifest, path)):
                where = path if path.startswith(OBJECT_STORES) else manifest.locate(path)
                raise InputError(f"{field}: there is no file {where}")
            fingerprints |= {file.name: file.fingerprint() for file in files if hashed}
    return Inputs(dataset_commits=commits, fingerprints=fingerprints)
