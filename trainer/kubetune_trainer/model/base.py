"""The model that a job starts from. Its config and tokenizer load at once, its weights when they are asked for."""

import difflib
import hashlib
import json
from functools import cached_property
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_api.spec.data import DEFAULT_MAX_LENGTH
from kubetune_trainer.data.templates import choose_template
from kubetune_trainer.hub import loading
from kubetune_trainer.inputs import model_folder


class Base:
    def __init__(self, manifest: Manifest, inputs: Inputs) -> None:
        self._spec = spec = manifest.spec
        self.location = str(model_folder(manifest, spec.model.name) or spec.model.name)
        self.commit = inputs.model_commit
        self._options = {"revision": self.commit, "trust_remote_code": spec.model.trust_remote_code}
        with loading(f"model.name: {spec.model.name} has no config that loads"):
            config = AutoConfig.from_pretrained(self.location, **self._options)
        _require_trainable(config, spec.model.name)
        with loading("model.config"):
            self.config = _overridden(config, spec.model.config)

        name = spec.model.tokenizer or spec.model.name
        with loading(f"model.tokenizer: {name} has no tokenizer that loads"):
            options = self._options | {"revision": inputs.tokenizer_commit}
            self.tokenizer = AutoTokenizer.from_pretrained(str(model_folder(manifest, name) or name), **options)
        if not self.tokenizer.is_fast or not self.tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"model.tokenizer: {name} has no tokenizer that the tokenizers library can run")
        if not self.tokenizer.eos_token:
            raise InputError(f"model.tokenizer: {name} has no end-of-sequence token, so no reply could end")
        self.template = choose_template(spec.data.template, self.tokenizer)

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @property
    def max_length(self) -> int:
        wanted, limit = self._spec.data.max_length, getattr(self.config.get_text_config(), "max_position_embeddings", 0)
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

    def load(self, dtype: torch.dtype | None, device: torch.device) -> Any:
        """The model, with nothing set to train. With no dtype it keeps the type in which it is stored."""
        with loading(f"model.name: the weights of {self._spec.model.name} do not load"):
            model, report = AutoModelForCausalLM.from_pretrained(
                self.location,
                config=self.config,
                dtype=dtype or "auto",
                device_map={"": device},
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._options,
            )
        if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
            raise InputError(
                f"model.name: {self._spec.model.name} has no weights that fit {len(absent)} tensors of the model, "
                f"such as {absent[0]}. Check model.name and model.config"
            )
        return model.requires_grad_(False)


def _require_trainable(config: Any, name: str) -> None:
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if getattr(config, "is_encoder_decoder", False) or not (
        has_own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise InputError(f"model.name: {name} is a {config.model_type} model, not a causal language model")
    if getattr(config, "quantization_config", None):
        raise InputError(f"model.name: {name} is stored quantised. Name the model that it was made from")


def _overridden(config: Any, overrides: dict[str, Any]) -> Any:
    """A config built anew, so that the model's own checks see the overrides."""
    if not overrides:
        return config
    values = _merged(
        config.to_dict(), {config.attribute_map.get(k, k): v for k, v in overrides.items()}, "model.config"
    )
    if values.get("layer_types") and "num_hidden_layers" in values:
        values["layer_types"] = values["layer_types"][: values["num_hidden_layers"]]
    return type(config).from_dict(values)


def _merged(values: dict[str, Any], overrides: dict[str, Any], field: str) -> dict[str, Any]:
    merged = dict(values)
    for key, value in overrides.items():
        if key not in values and not field.endswith("rope_parameters"):  # each kind of RoPE brings its own keys
            (nearest,) = difflib.get_close_matches(key, [str(known) for known in values], n=1, cutoff=0)
            raise InputError(f"{field}.{key}: the model has no such setting; the nearest one is {nearest}")
        if isinstance(value, dict) and isinstance(values.get(key), dict) and values[key]:
            value = _merged(values[key], value, f"{field}.{key}")
        # A manifest cannot tell 0.0 from 0, and a config checks types.
        merged[key] = float(value) if type(value) is int and isinstance(values.get(key), float) else value
    return merged
