"""Opens the model of `generate`, `predict` and `evaluate`, and the base that it was trained from."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from transformers.utils import CHAT_TEMPLATE_FILE, CONFIG_NAME

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_api.spec.model import ModelSpec
from kubetune_trainer.adapters.cache import AdapterCache
from kubetune_trainer.adapters.loader import load_adapter
from kubetune_trainer.adapters.stored import StoredAdapter
from kubetune_trainer.commands.model_files import CARD, ModelFiles, find_model, on_the_hub
from kubetune_trainer.commands.settings import with_fields
from kubetune_trainer.data.rows import Integers, Row
from kubetune_trainer.data.sampling.batching import micro_batches
from kubetune_trainer.data.templates.text import AlpacaTemplate, PlainTemplate
from kubetune_trainer.inputs import pinning
from kubetune_trainer.inputs.hub import hub_errors, resolve_commit
from kubetune_trainer.model.forward.blocks import blocks_of
from kubetune_trainer.model.forward.classifier import ClassifierRunner
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.forward.fusion import fuse
from kubetune_trainer.model.forward.runner import ModelRunner
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.generation.sampler import Sampler
from kubetune_trainer.model.kernels.selection import select_kernels
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.variants import open_model_source
from kubetune_trainer.model.variants.vision import VisionSource
from kubetune_trainer.model.weights.generation_config import set_generation_config
from kubetune_trainer.model.weights.placement import Placement
from kubetune_trainer.runtime.device import claim_device
from kubetune_trainer.scoring.replies import ReplyReader
from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.tasks import TASKS
from kubetune_trainer.tasks.objective import Floats
from kubetune_trainer.training.micro_batches import DeviceMemoryError

log = logging.getLogger(__name__)

PASS_TOKENS = 4096


@dataclass(frozen=True)
class Model:
    """A model whose weights are not loaded yet."""

    source: ModelSource
    """It has the tokenizer and the template, and under `manifest` the command's settings."""
    load: Callable[[], Any]
    origins: Sequence[Path | str] = ()
    """The folders and the Hub commits that it is made of."""

    @property
    def labels(self) -> list[str]:
        """A classifier's, in the order of their ids."""
        return list(self.source.inputs.labels or ())

    @contextmanager
    def loaded(self, dtype: str) -> Iterator["LoadedModel"]:
        """Put it on one device. `auto` is float32 on a CPU, and the stored type on a GPU."""
        device, model = claim_device(0, 1), self.load()
        automatic = model.get_input_embeddings().weight.dtype if device.type == "cuda" else torch.float32
        chosen = automatic if dtype == "auto" else getattr(torch, dtype)
        try:
            adapted = [weight for weight in model.parameters() if weight.requires_grad]
            Placement(model, adapted, {}, device, chosen).move(model)
            with torch.no_grad(), AdapterCache(blocks_of(self.source.body(model))).keeping():
                runner = self.source.runner(model, chosen)
                runner.set_training(False)
                runner.use_loss_kernel((kernels := select_kernels("auto", device, chosen)).cross_entropy_)
                fuse(model, device, kernels)
                yield LoadedModel(self.source, runner)
        except torch.OutOfMemoryError:
            raise DeviceMemoryError(
                'the model does not fit in the GPU\'s memory. Use a larger one, or set CUDA_VISIBLE_DEVICES=""'
            ) from None
        finally:
            for weight in model.parameters():  # Its hooks form cycles, which would hold the next model's memory.
                weight.data = weight.new_empty(0)


@dataclass
class LoadedModel:
    source: ModelSource
    runner: ModelRunner
    _sampler: Sampler | None = field(default=None, init=False)

    @property
    def batch_rows(self) -> int:
        """How many rows to work on between two reports of progress."""
        return 256 if self.runner.device.type == "cuda" else 64

    def stop_as_served(self, reader: ReplyReader) -> None:
        """Add the stop tokens of the model's generation config to those of its template."""
        set_generation_config(self.runner.model, self.source.tokenizer, self.source.template)
        reader.stop_ids = list(self.runner.model.generation_config.eos_token_id)

    def sample(self, prompts: Sequence[Row], decoding: Decoding) -> list[Integers]:
        assert isinstance(self.runner, DecoderRunner)
        self._sampler = self._sampler or Sampler(self.runner, longest_input=self.source.longest_input)
        return self._sampler.sample(prompts, decoding) if prompts else []

    def probabilities(self, rows: Sequence[Row]) -> Floats:
        """Return a classifier's [rows, labels] probabilities."""
        assert isinstance(self.runner, ClassifierRunner)
        result, lengths = np.empty((len(rows), self.runner.model.config.num_labels)), [row.length for row in rows]
        for batch in micro_batches(sorted(range(len(rows)), key=lambda at: -lengths[at]), lengths, PASS_TOKENS, True):
            result[batch] = self.runner.logits([rows[at] for at in batch]).double().softmax(1).cpu().numpy()
        if not np.isfinite(result).all():
            raise InputError("the model's output is not finite. Try --set model.dtype=float32")
        return result


def open_model(files: ModelFiles, settings: Manifest) -> Model:
    """Read the config and the tokenizer, which an export has as training left them."""
    if files.is_adapter:
        return _open_adapter(files, settings)
    name = files.name if files.commit else str(files.folder)
    source = _open_source(settings, name, files.commit, _labels_of(files), files)
    return Model(source, source.load, [files.commit or files.folder])


@contextmanager
def open_base(files: ModelFiles, model: Model, why: str, is_reference: bool = False) -> Iterator[Model]:
    """Open the model that training started from. It reads the same tokens as `model`. `why` names what needs it.

    A continued run starts from the earlier run's model, but its reference is where the first run started.
    """
    with ExitStack() as stack:
        try:
            base = _base_of(files, model, stack, is_reference)
            if model.source.vision and not base.source.vision:
                raise InputError("it was loaded without its image encoder")
            if base.source.tokenizer.get_vocab() != model.source.tokenizer.get_vocab() or base.labels != model.labels:
                raise InputError("it has another vocabulary, or other labels. Give the run directory as MODEL")
        except InputError as error:
            raise InputError(f"{why} needs the model that {files.name} was trained from: {error}") from None
        yield base


def _base_of(files: ModelFiles, model: Model, stack: ExitStack, is_reference: bool) -> Model:
    settings = model.source.manifest
    if (job := files.job) and files.record:
        if (earlier := job.spec.training.continue_from) and not is_reference:
            return open_model(stack.enter_context(find_model(str(job.locate(earlier)))), settings)
        pinning.require_same_model(job, files.record)
        source = TASKS[job.spec.task].open_model(job, files.record)
        if not (name := job.spec.adapter.from_):
            return Model(source, source.load)
        folder = pinning.on_disk(job, name) or on_the_hub(name, files.record.adapter_commit or "main").folder
        return Model(source, lambda: load_adapter(folder, source.load(), None))
    if files.is_adapter:
        if (record := StoredAdapter(files.folder, files.name).record) and record.merges:
            raise InputError("its snapshot holds ReLoRA's merges. Give the run directory as MODEL")
        return _open_adapter(files, settings, with_adapter=False)
    name, revision = _base_on_the_card(files.folder / CARD)
    source = _open_source(settings, name, resolve_commit("base_model", name, revision), model.labels, files)
    return Model(source, source.load)


def _base_on_the_card(card: Path) -> tuple[str, str]:
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        text = card.read_text(encoding="utf-8")
        named = yaml.safe_load(text.split("---\n")[1])["base_model"]
        (name,) = named if isinstance(named, list) else [named]
        return str(name), next(iter(re.findall(r"baseCommit: '?([0-9a-f]{40})", text)), "main")
    raise InputError("its card names no base_model. Give the run directory as MODEL, or evaluate the base by itself")


def _open_adapter(files: ModelFiles, settings: Manifest, with_adapter: bool = True) -> Model:
    stored, folder = StoredAdapter(files.folder, files.name), files.folder
    if not (name := stored.config.get("base_model_name_or_path")):
        raise InputError(f"{files.name} names no base_model_name_or_path")
    if stored.record and stored.record.snapshot is not None:
        beside = RunDirectory(folder.resolve().parent).snapshot(stored.record.snapshot)
        name = str(beside) if beside.is_dir() else name  # The run directory may have moved since the export.
    if Path(name).exists():
        name, commit = str(Path(name).absolute()), None
    elif pinning.is_a_path("base", name):
        raise InputError(f"{files.name} is an adapter on {name}, which is not there")
    else:
        commit = resolve_commit(f"the base of {files.name}", name, stored.config.get("revision") or "main")

    tokenizer = str(folder) if (folder / "tokenizer_config.json").exists() else None
    base = source = _open_source(settings, name, commit, _labels_of_adapter(stored), files, tokenizer)
    if base.vision and (folder / CHAT_TEMPLATE_FILE).exists() and any(folder.glob("*processor_config.json")):
        own = _naming(settings, str(folder))  # The adapter's processor has the template and the settings of training.
        source = _with_its_template(VisionSource(own, Inputs(), base.config))

    def load() -> Any:
        return load_adapter(folder, base.load(), None) if with_adapter else base.load()

    return Model(source, load, [folder, commit or Path(name)])


def _open_source(
    settings: Manifest,
    name: str,
    commit: str | None,
    labels: list[str],
    files: ModelFiles,
    tokenizer: str | None = None,
) -> ModelSource:
    counts = (files.record and files.record.labels) or {}
    inputs = Inputs(
        model_commit=commit,
        tokenizer_commit=None if tokenizer else commit,
        labels={label: counts.get(label, 1) for label in labels} or None,
    )
    source = open_model_source(_naming(settings, name, tokenizer), inputs, bool(labels))
    if source.new_ids:
        raise InputError(f"data.template: {files.name} has no tokens for the markers of {settings.spec.data.template}")
    return source if labels else _with_its_template(source)


def _naming(settings: Manifest, name: str, tokenizer: str | None = None) -> Manifest:
    if not Path(name).is_absolute() and settings.locate(name).exists():
        raise InputError(f"{settings.locate(name)} would be taken for {name} on the Hub. Rename it")
    model = ModelSpec.model_validate(settings.spec.model.to_dict() | {"name": name, "tokenizer": tokenizer})
    return with_fields(settings, model=model)


def _with_its_template(source: ModelSource) -> ModelSource:
    """Recognise the chat template that an export has in place of the plain or the alpaca one."""
    for template in (PlainTemplate(source.tokenizer), AlpacaTemplate(source.tokenizer)):
        if source.manifest.spec.data.template == "auto" and source.template.jinja.endswith(template.jinja):
            source.template = template
    return source


def _labels_of(files: ModelFiles) -> list[str]:
    with hub_errors(f"{files.name} holds no model that loads"):
        config = json.loads((files.folder / CONFIG_NAME).read_bytes())
        if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            return []
        names = config.get("id2label") or {index: f"LABEL_{index}" for index in range(2)}
        labels = [str(names[index]) for index in sorted(names, key=int)]
    if len(set(labels)) < max(2, len(labels)) or config.get("problem_type") not in (
        None,
        "single_label_classification",
    ):
        raise InputError(f"{files.name} is no classifier that chooses one of several labels")
    return labels


def _labels_of_adapter(stored: StoredAdapter) -> list[str]:
    """peft's format has no place for a classifier's labels, so those of another program's adapter are numbered."""
    if stored.record or stored.config.get("task_type") != "SEQ_CLS":
        return (stored.record and stored.record.labels) or []
    return [f"LABEL_{index}" for index in range(min(map(len, stored.extras.values()), default=2))]
