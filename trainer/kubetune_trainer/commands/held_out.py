"""Chooses and tokenises the rows of `evaluate`: the job's own held-out rows, or those of --data."""

import logging

from kubetune_api.errors import InputError
from kubetune_api.inputs import all_sources
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_api.spec.data import Columns, Source
from kubetune_api.spec.tasks import TaskName
from kubetune_trainer.commands.model_files import ModelFiles
from kubetune_trainer.commands.models import Model
from kubetune_trainer.commands.settings import pin_sources, with_fields
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.readers.sources import PinnedSource
from kubetune_trainer.data.rows import Rows
from kubetune_trainer.data.sampling.splits import load_held_out, sources_of
from kubetune_trainer.model.generation.decoding import samples_every_reply
from kubetune_trainer.tasks import TASKS

log = logging.getLogger(__name__)

_CHOSEN = [Columns(completion="chosen"), Columns(messages="chosen")]


def own_rows(files: ModelFiles, model: Model, split: str | None, is_changed: bool) -> tuple[TaskName, Rows]:
    """Read a split of the model's job, by default the test where it has one. --set `is_changed` its data section."""
    settings = model.source.manifest
    data = settings.spec.data
    if not (files.record and (data.has_validation or data.test)):
        raise InputError(f"{files.name} has no held-out rows of its own. Give some with --data")
    has_test = bool(data.test or data.test_fraction)
    if not (has_test if (split := split or ("test" if has_test else "validation")) == "test" else data.has_validation):
        raise InputError(f"--split: the job has no {split} rows")
    is_drawn = data.test_fraction or (data.validation_fraction and split == "validation")
    needed = ("train" if data.validation_fraction else "validation") if is_drawn else split
    sources = {field: source for field, source in all_sources(settings.spec) if field.startswith(f"data.{needed}[")}
    try:
        inputs = pin_sources(settings, sources, files.record)
    except InputError as error:
        raise InputError(f"{error}. Give the rows with --data") from None

    used = inputs.fingerprints | {name: digest for name, digest in _code_of(settings) if not is_changed}
    changed = [name for name, digest in used.items() if files.record.fingerprints.get(name) != digest]
    if is_drawn and (changed or is_changed):
        cause = f"{changed[0]} has changed since the run" if changed else "--set changes how rows are read"
        raise InputError(f"{cause}, so the share that it held out cannot be found again. Give the rows with --data")
    if changed:
        log.warning("%s has changed since the run", ", ".join(changed))
    task = "grpo" if samples_every_reply(settings.spec) else _scored_as(settings.spec.task, model)
    return task, _load(settings, inputs, TASKS[task].encoder(model.source), split, model)


def given_rows(model: Model, source: Source, columns: list[Columns], is_scored: bool) -> tuple[TaskName, Rows]:
    """Read a source as the job's task does. Failing that, read prompts with their replies, and then prompts alone."""
    settings = model.source.manifest
    inputs = pin_sources(settings, {"--data": source}, Inputs())
    own = _scored_as(settings.spec.task, model)
    own = "sft" if is_scored and TASKS[own].encoder_class.makes_blocks else own  # A block has no prompt.
    readings: list[tuple[TaskName, Columns]] = [(own, wanted) for wanted in columns]
    if not model.labels:
        readings += [("sft", wanted) for wanted in columns + _CHOSEN * (Columns() in columns)]
        readings += [("grpo", wanted) for wanted in columns]
    refusals = []
    for task, wanted in dict.fromkeys(readings):
        fields = {"validation": [], "validation_fraction": 0, "test": [source], "test_fraction": 0, "columns": wanted}
        manifest, encoder = with_fields(settings, "data", **fields), TASKS[task].encoder(model.source)
        try:
            next(encoder.reader.examples(PinnedSource(source, manifest, inputs)), None)
        except InputError as refusal:
            refusals.append(refusal)
        else:
            return task, _load(manifest, inputs, encoder, "test", model)
    raise refusals[0]


def _scored_as(task: TaskName, model: Model) -> TaskName:
    """A student is judged on the replies of the rows, so that no teacher need be loaded."""
    return "classify" if model.labels else "sft" if task == "distill" else task


def _load(settings: Manifest, inputs: Inputs, encoder: Encoder, split: str, model: Model) -> Rows:
    rows = load_held_out(settings, inputs, encoder, split)
    if model.labels and not set(rows.groups) <= set(model.labels):
        sources = (source for name in (split, "validation") for source in sources_of(settings, inputs, name))
        examples = (example for source in sources for _, example in encoder.reader.examples(source))
        unknown = next(example for example in examples if example.group not in model.labels)
        raise InputError(f"{unknown.where}: the model has no label {unknown.group!r}, only such as {model.labels[0]!r}")
    return rows


def _code_of(settings: Manifest) -> list[tuple[str, str]]:
    transform = PinnedSource(settings.spec.data.train[0], settings, Inputs()).transform
    return [(transform.file, transform.digest)] if transform else []
