"""The model that a job starts from. Its config and tokenizer load at once, its weights when they are asked for."""

import copy
import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_api.spec.data import DEFAULT_MAX_LENGTH
from kubetune_trainer.data.templates import choose_template
from kubetune_trainer.hub import loading
from kubetune_trainer.inputs import on_disk
from kubetune_trainer.model.config import adjust_config, read_config
from kubetune_trainer.model.positions.config import choose_positions, complete_positions
from kubetune_trainer.model.positions.scaling import length_limit
from kubetune_trainer.model.tensors import load_over, read_tensors, under_own_names
from kubetune_trainer.model.vocabulary import add_tokens, make_rows
from kubetune_trainer.seeding import derive_seed


class Base:
    def __init__(self, manifest: Manifest, inputs: Inputs) -> None:
        self.manifest, self.inputs = manifest, inputs
        self._spec = spec = manifest.spec.model
        self.location = str(on_disk(manifest, spec.name) or spec.name)
        self._trust = {"trust_remote_code": spec.trust_remote_code}
        config = read_config(spec, self.location, revision=inputs.model_commit, **self._trust)
        self.tokenizer = self._load_tokenizer(spec.tokenizer or spec.name)
        added = add_tokens(self.tokenizer, spec)
        self.config = adjust_config(choose_positions(config, spec), spec, self.tokenizer)
        complete_positions(self.config, manifest.spec, self.tokenizer)
        self.template = choose_template(manifest.spec.data.template, self.tokenizer)

        stored_rows = int(self.config.get_text_config().vocab_size)
        self.vocabulary_size = max(stored_rows, added.stop) if added else stored_rows
        self.new_ids = range(min(added.start, stored_rows), added.stop) if added else range(0)
        """The tokens whose embedding rows have yet to be learned."""

    @property
    def is_derived(self) -> bool:
        """Whether `load` gives another model than model.name does. Dropout alone makes no other model."""
        reconfigured = self._spec.rope_scaling or any("drop" not in key for key in self._spec.config)
        return bool(self._spec.from_scratch or self._spec.weights or self.new_ids or reconfigured)

    @property
    def max_length(self) -> int:
        wanted = self.manifest.spec.data.max_length
        limit = length_limit(self.config.get_text_config())
        if not limit or not 0 < limit < wanted:
            return wanted
        if wanted != DEFAULT_MAX_LENGTH:
            raise InputError(f"data.maxLength is {wanted}, but the model takes at most {limit} tokens")
        return int(limit)

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        described = [rules, self.tokenizer.special_tokens_map, self.tokenizer.chat_template]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def load(self, snapshot: Path | None = None) -> Any:
        """The starting model, or a snapshot that has replaced it: frozen, on the CPU, in the type it is stored in."""
        if snapshot:
            return AutoModelForCausalLM.from_pretrained(snapshot, dtype="auto", **self._trust).requires_grad_(False)
        model = (self._random() if self._spec.from_scratch else self._pretrained()).requires_grad_(False)
        if self.new_ids and not self._spec.from_scratch:
            make_rows(model, self.new_ids)
        if self._spec.weights:
            with loading("model.weights"):
                tensors = read_tensors(self.manifest.locate(self._spec.weights))
                load_over(model, under_own_names(model, tensors), "model.weights")
        return model

    def _load_tokenizer(self, name: str) -> Any:
        with loading(f"model.tokenizer: {name} has no tokenizer that loads"):
            location = str(on_disk(self.manifest, name) or name)
            tokenizer = AutoTokenizer.from_pretrained(location, revision=self.inputs.tokenizer_commit, **self._trust)
        if not tokenizer.is_fast or not tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"model.tokenizer: {name} has no tokenizer that the tokenizers library can run")
        if not tokenizer.eos_token and "eos_token" not in self._spec.special_tokens:
            raise InputError(f"{name} has no end-of-sequence token. Give one in model.specialTokens.eos_token")
        return tokenizer

    def _random(self) -> Any:
        torch.default_generator.manual_seed(derive_seed(self.manifest.spec.training.seed, "weights"))
        with loading("model.config: no model can be built from this config"):
            return AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=torch.float32, **self._trust)

    def _pretrained(self) -> Any:
        with loading(f"model.name: the weights of {self._spec.name} do not load"):
            model, report = AutoModelForCausalLM.from_pretrained(
                self.location,
                revision=self.inputs.model_commit,
                config=copy.deepcopy(self.config),
                dtype=torch.float32 if self._spec.weights else "auto",  # What is loaded over it must not be rounded.
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._trust,
            )
        if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
            raise InputError(
                f"model.name: {self._spec.name} has no weights that fit {len(absent)} tensors of the model, "
                f"such as {absent[0]}. Check model.name and model.config"
            )
        return model
