"""Opens the base model of a job. Its config and tokenizer load at once, and its weights only on request."""

import copy
import hashlib
import json
import math
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_api.spec.data import DEFAULT_MAX_LENGTH
from kubetune_trainer.data.templates import CHATML_MARKERS, Template, choose_template, given_template
from kubetune_trainer.data.templates.text import PlainTemplate
from kubetune_trainer.inputs.hub import hub_errors, load
from kubetune_trainer.inputs.pinning import on_disk
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.forward.runner import ModelRunner
from kubetune_trainer.model.forward.vision import Vision
from kubetune_trainer.model.positions.config import choose_positions, complete_positions
from kubetune_trainer.model.positions.modeling_positioned_llama import PositionedLlamaConfig
from kubetune_trainer.model.positions.rope_scaling import has_rope, length_limit
from kubetune_trainer.model.weights.balancing import BALANCING_SETTINGS, balancing_coefficient, switch_balancing
from kubetune_trainer.model.weights.config import adjust_config, takes_images
from kubetune_trainer.model.weights.generation_config import set_generation_config
from kubetune_trainer.model.weights.loading import from_pretrained
from kubetune_trainer.model.weights.multimodal import put_into, renamed, text_modules
from kubetune_trainer.model.weights.prequantized import Prequantized
from kubetune_trainer.model.weights.shards import WeightTransform, save_in_shards
from kubetune_trainer.model.weights.stored_files import PROCESSOR_TEMPLATE, TEKKEN, VOCABULARY, StoredFiles
from kubetune_trainer.model.weights.tensors import load_over, load_pretrained, read_tensors, under_own_names
from kubetune_trainer.model.weights.vocabulary import add_tokens, make_rows
from kubetune_trainer.model.weights.weight_files import WeightFiles
from kubetune_trainer.runtime import paging
from kubetune_trainer.runtime.seeding import derive_seed


class ModelSource:
    """The source of a causal language model. `variants` has the other kinds, and `open_model_source`."""

    auto_class: ClassVar[Any] = AutoModelForCausalLM
    peft_task: ClassVar[str] = "CAUSAL_LM"
    pipeline: ClassVar[str] = "text-generation"
    replaces_base: ClassVar[bool] = True
    """Whether an export has the architecture of model.name, and so keeps all that serving it needs."""
    vision: Vision | None = None

    def __init__(self, manifest: Manifest, inputs: Inputs, config: Any) -> None:
        """Load the tokenizer, and apply the job's settings to `config`, the stored config of model.name."""
        self.manifest, self.inputs = manifest, inputs
        self._spec = spec = manifest.spec.model
        self.location = str(on_disk(manifest, spec.name) or spec.name)
        self._trust = {"trust_remote_code": spec.trust_remote_code}
        self.tokenizer = self._load_tokenizer(spec.tokenizer or spec.name)
        added = self._add_tokens()
        self._named_weights = getattr(config, "transformers_weights", None)
        config = copy.deepcopy(config)
        self.prequantized = Prequantized.taken_from(config, f"model.name: {spec.name}")
        self.config = self._configure(config)
        self.template = self._choose_template()

        stored_rows = int(self.config.get_text_config().vocab_size)
        self.vocabulary_size = max(stored_rows, added.stop) if added else stored_rows
        self.new_ids = range(min(added.start, stored_rows), added.stop) if added else range(0)
        """The tokens whose embedding rows have yet to be learned."""

    @property
    def could_take_images(self) -> bool:
        """Whether this is the language model of a checkpoint that also has an image encoder."""
        return self.vision is None and takes_images(self.config)

    @property
    def is_derived(self) -> bool:
        """Whether `load` gives another model than model.name does. Settings of training alone make no other."""
        keys = self._spec.config.keys() - BALANCING_SETTINGS
        reconfigured = self._spec.rope_scaling or any("drop" not in key for key in keys)
        return bool(self._spec.from_scratch or self._spec.weights or self.new_ids or reconfigured)

    @property
    def needs_first_snapshot(self) -> bool:
        """Whether to save a derived model as snapshot 0, since its frozen weights would exist nowhere else.

        A continued run has a copy there of the snapshot that it goes on from.
        """
        if self.inputs.origin:
            return self.inputs.origin.snapshot is not None
        return self.is_derived and bool(
            self.manifest.spec.adapter_type != "none" or self._spec.train or self._spec.freeze
        )

    @cached_property
    def stored_files(self) -> StoredFiles | None:
        """The files of model.name, if the export is to be served in its place."""
        is_replaced = self.replaces_base and not (self._spec.from_scratch or self._spec.vision_encoder)
        return StoredFiles(self.location, self.inputs.model_commit, self.prequantized) if is_replaced else None

    @property
    def named_export_dtype(self) -> torch.dtype | None:
        names = (self.manifest.spec.export.dtype, self._spec.dtype)
        return next((getattr(torch, name) for name in names if name != "auto"), None)

    def export_dtype(self, stored: torch.dtype = torch.float32) -> torch.dtype:
        return self.named_export_dtype or self.config.dtype or stored

    @property
    def unpacking_notice(self) -> str | None:
        """What becomes of a checkpoint that is stored quantised, for the log and the plan."""
        if not self.prequantized or self._spec.from_scratch:
            return None
        unpacked, exported = (str(t).removeprefix("torch.") for t in (self.prequantized.dtype, self.export_dtype()))
        is_packed_again = self._spec.quantization != "none"
        held = f"packed again in {self._spec.quantization}" if is_packed_again else "stay so without model.quantization"
        return (
            f"{self._spec.name} is stored in {self.prequantized.format}. Its weights are unpacked to {unpacked}, and "
            f"{held}. The merged export is an unquantised {exported} model"
        )

    @property
    def max_length(self) -> int:
        wanted = self.manifest.spec.data.max_length
        limit = self._length_limit()
        if not limit or not 0 < limit < wanted:
            return wanted
        if wanted != DEFAULT_MAX_LENGTH:
            raise InputError(f"data.maxLength is {wanted}, but the model takes at most {limit} tokens")
        return int(limit)

    @property
    def longest_input(self) -> float:
        """The most tokens that a forward pass can take. Only learned position embeddings set a limit."""
        config = self.config.get_text_config()
        is_relative = has_rope(config) or isinstance(config, PositionedLlamaConfig) or getattr(config, "alibi", False)
        return math.inf if is_relative else self._length_limit() or math.inf

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        described = [rules, self.tokenizer.special_tokens_map, self.tokenizer.chat_template]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def load(self, snapshot: Path | None = None) -> Any:
        """Load the starting model or a snapshot: frozen, in its stored dtype, with its weights left in their files."""
        if snapshot:
            config = AutoConfig.from_pretrained(snapshot, **self._trust)
            switch_balancing(config, on=bool(balancing_coefficient(self.config.get_text_config())))
            model, _ = from_pretrained(self.auto_class, str(snapshot), config, None, dtype="auto", **self._trust)
            return model.requires_grad_(False)
        if self.inputs.model_commit:
            with TemporaryDirectory() as folder:  # If the Hub were down at the export, these would pass for absent.
                self._copy_companions(Path(folder))
        is_made_here = self._spec.from_scratch or self._spec.weights or self._spec.vision_encoder
        with paging.on_disk() if is_made_here else nullcontext():
            model = self._build().requires_grad_(False)
        if self.new_ids and not self._spec.from_scratch:
            make_rows(model, self.new_ids)
        if self._spec.weights:
            with hub_errors("model.weights"):
                tensors = read_tensors(self.manifest.locate(self._spec.weights))
                load_over(model, under_own_names(model, tensors), "model.weights")
        return model

    def weight_files(self) -> list[WeightFiles]:
        """List the pretrained models that `load` reads."""
        if self._spec.from_scratch:
            return []
        what = f"model.name: {self._spec.name}"
        return [WeightFiles(what, self.location, self.inputs.model_commit, self._named_weights)]

    def on_meta_device(self) -> Any:
        """Build the model with no weights."""
        with torch.device("meta"), hub_errors("model.config: no model can be built from this config"):
            return self.auto_class.from_config(copy.deepcopy(self.config), **self._trust).requires_grad_(False)

    def runner(self, model: Any, dtype: torch.dtype) -> ModelRunner:
        return DecoderRunner(model, dtype, self.vision, self.manifest.spec.runtime.attention)

    def body(self, model: Any) -> nn.Module:
        """Return the module that an adapter goes on, unless the job names layers."""
        body: nn.Module = model.get_decoder() if takes_images(model.config) else model
        return body

    def used_modules(self, model: Any) -> set[nn.Module]:
        """Return the modules that the rows pass through. No other is adapted, quantised or fully trained."""
        return set(model.modules()) if self.vision else text_modules(model)

    def new_modules(self, model: Any) -> list[str]:
        """Return the names of the modules that model.name did not bring. They always train."""
        return []

    def save(
        self, folder: Path, model: Any, transform: WeightTransform = lambda _, w: w, dtype: torch.dtype | None = None
    ) -> None:
        """Save the model with its tokenizer and companion files. This consumes its weights."""
        if model.can_generate():
            set_generation_config(model, self.tokenizer, self.template)
        whole, files = self._with_the_rest(model), self.stored_files
        switch_balancing(whole.config, on=False)
        names = renamed(dict(whole.named_parameters()), dict(model.named_parameters()))

        def left_over(written: set[str]) -> Iterable[tuple[str, Tensor]]:
            return files.left_over(whole, written, bool(self._spec.config)) if files else ()

        save_in_shards(folder, whole, lambda name, stored: transform(names[name], stored), dtype, left_over)
        self.save_preprocessing(folder)
        self._copy_companions(folder)

    def _copy_companions(self, folder: Path) -> None:
        """Copy the base's files that serving needs and transformers does not save, where they are still right."""
        if not (files := self.stored_files):
            return
        data, has_own_tokenizer = self.manifest.spec.data, self._spec.tokenizer in (None, self._spec.name)
        has_own_template = data.template in ("auto", "chat") and not (data.chat_template or data.chat_template_kwargs)
        still_holds = {
            VOCABULARY: not self.new_ids,
            TEKKEN: has_own_template and not self.new_ids,
            PROCESSOR_TEMPLATE: has_own_template and self.could_take_images,
        }
        files.copy_companions([name for name in still_holds if has_own_tokenizer and still_holds[name]], folder)
        if takes_images(self.config):
            files.copy_processors(folder)

    def _with_the_rest(self, model: Any) -> Any:
        """Put a language model that was loaded alone back into its multimodal checkpoint."""
        if not self.stored_files or not self.could_take_images or takes_images(model.config):
            return model
        whole = self._instantiate(AutoModelForImageTextToText, self.config)
        put_into(whole, model)
        return whole

    def save_preprocessing(self, folder: Path) -> None:
        """Save the tokenizer or processor, with the template that training used."""
        self._served_tokenizer().save_pretrained(folder)

    def _served_tokenizer(self) -> Any:
        tokenizer = copy.copy(self.tokenizer)
        if isinstance(self.template, PlainTemplate):
            tokenizer.chat_template = self._for_this_model(self.template.jinja)
        return tokenizer

    def _load_tokenizer(self, name: str) -> Any:
        location = str(on_disk(self.manifest, name) or name)
        tokenizer = load(
            f"model.tokenizer: {name} has no tokenizer that loads",
            lambda: AutoTokenizer.from_pretrained(location, revision=self.inputs.tokenizer_commit, **self._trust),
        )
        if not tokenizer.is_fast or not tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"model.tokenizer: {name} has no tokenizer that the tokenizers library can run")
        return tokenizer

    def _add_tokens(self) -> range:
        markers = CHATML_MARKERS if self.manifest.spec.data.template == "chatml" else []
        return add_tokens(self.tokenizer, self._spec, markers)

    def _configure(self, stored: Any) -> Any:
        config = adjust_config(choose_positions(stored, self._spec), self._spec, self.tokenizer)
        complete_positions(config, self.manifest.spec, self.tokenizer)
        return config

    def _choose_template(self) -> Template:
        if not self.tokenizer.eos_token:
            name = self._spec.tokenizer or self._spec.name
            raise InputError(f"{name} has no end-of-sequence token. Give one in model.specialTokens.eos_token")
        if given := given_template(self.manifest, self.tokenizer):
            self.tokenizer.chat_template = self._for_this_model(given)
        elif not self.tokenizer.chat_template and self.could_take_images and self.stored_files:
            self.tokenizer.chat_template = self.stored_files.processor_template()
        return choose_template(self.manifest.spec.data, self.tokenizer, in_parts=self.vision is not None)

    def _for_this_model(self, template: str) -> str:
        """Adapt a chat template that was not written for this model's messages."""
        return template

    def _length_limit(self) -> int:
        return length_limit(self.config.get_text_config())

    def _build(self) -> Any:
        return self._instantiate(self.auto_class, self.config)

    def _instantiate(self, auto_class: Any, config: Any) -> Any:
        torch.default_generator.manual_seed(derive_seed(self.manifest.spec.training.seed, "weights"))
        if self._spec.from_scratch:
            with hub_errors("model.config: no model can be built from this config"):
                return auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, **self._trust)
        return load_pretrained(
            auto_class,
            self.location,
            f"model.name: {self._spec.name}",
            self._may_be_absent,
            revision=self.inputs.model_commit,
            config=copy.deepcopy(config),
            prequantized=self.prequantized,
            # What is loaded over it, or joined to it, must not be rounded.
            dtype=torch.float32 if self._spec.weights or self._spec.vision_encoder else "auto",
            **self._trust,
        )

    def _may_be_absent(self, model: Any) -> list[str]:
        return []
