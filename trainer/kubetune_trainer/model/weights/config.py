"""Reads the base model's config, and applies the job's overrides."""

import difflib
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from kubetune_api.errors import InputError
from kubetune_api.spec.model import ModelSpec
from kubetune_trainer.inputs.hub import hub_errors, load

_LLAMA = {"num_hidden_layers": 24, "max_position_embeddings": 1024, "rms_norm_eps": 1e-6}
_PRESETS = {
    "llama-250m": _LLAMA | {"hidden_size": 768, "intermediate_size": 2560, "num_attention_heads": 16},
    "llama-1b": _LLAMA | {"hidden_size": 2048, "intermediate_size": 5461, "num_attention_heads": 32},
}
_MAPPINGS = {
    AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForSequenceClassification: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
}


def read_config(spec: ModelSpec, location: str, **options: Any) -> Any:
    if spec.name in _PRESETS:
        return AutoConfig.for_model("llama", **_PRESETS[spec.name])
    what = f"model.name: {spec.name} has no config that loads"
    return load(what, lambda: AutoConfig.from_pretrained(location, **options))


def adjust_config(config: Any, spec: ModelSpec, tokenizer: Any) -> Any:
    if spec.from_scratch:
        config.dtype = torch.float32
        # No pad id: nothing is padded, and the model would never train that token's embedding.
        ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        config.get_text_config().update(ids | {"vocab_size": len(tokenizer)})
    with hub_errors("model.config"):
        return _overridden(config, spec.config)


def can_load(auto_class: Any, config: Any) -> bool:
    has_own_code = auto_class.__name__ in (getattr(config, "auto_map", None) or {})
    is_known = has_own_code or type(config) in _MAPPINGS[auto_class]
    return is_known and not getattr(config, "is_encoder_decoder", False)


def takes_images(config: Any) -> bool:
    return can_load(AutoModelForImageTextToText, config)


def generating_class(config: Any) -> Any:
    """Return the Auto class that loads all of a checkpoint that generates text."""
    return AutoModelForImageTextToText if takes_images(config) else AutoModelForCausalLM


def _overridden(config: Any, overrides: dict[str, Any]) -> Any:
    """Build the config anew with the overrides, so that the model's own checks see them."""
    if not overrides:
        return config
    values = overlaid(
        config.to_dict(), {config.attribute_map.get(k, k): v for k, v in overrides.items()}, "model.config"
    )
    if values.get("layer_types") and "num_hidden_layers" in values:
        values["layer_types"] = values["layer_types"][: values["num_hidden_layers"]]
    heads = "num_attention_heads"
    if (
        values.get("head_dim")
        and "head_dim" not in overrides
        and config.head_dim * getattr(config, heads) == config.hidden_size
    ):
        values["head_dim"] = values["hidden_size"] // values[heads]  # It followed from those two, and still does.
    return type(config).from_dict(values)


def overlaid(values: dict[str, Any], overrides: dict[str, Any], field: str) -> dict[str, Any]:
    """Return the settings with some replaced. An override that names no setting is an error."""
    merged = dict(values)
    for key, value in overrides.items():
        if key not in values and not field.endswith("rope_parameters"):  # each kind of RoPE brings its own keys
            (nearest,) = difflib.get_close_matches(key, [str(known) for known in values], n=1, cutoff=0)
            raise InputError(f"{field}.{key}: the model has no such setting; the nearest one is {nearest}")
        if isinstance(value, dict) and isinstance(values.get(key), dict) and values[key]:
            value = overlaid(values[key], value, f"{field}.{key}")
        # A manifest cannot tell 0.0 from 0, and a config checks types.
        merged[key] = float(value) if type(value) is int and isinstance(values.get(key), float) else value
    return merged
