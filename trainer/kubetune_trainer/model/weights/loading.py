"""Loads a pretrained model so that its weights take no memory until they are used."""

import copy
import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import MergeModulelist, Transpose

from kubetune_api.errors import InputError
from kubetune_trainer.model.weights.deferred import Loading, plain
from kubetune_trainer.model.weights.prequantized import Prequantized
from kubetune_trainer.model.weights.stored_files import StoredFiles

_IN_A_BLOCK = re.compile(r"\.\d+\.")


def from_pretrained(
    auto_class: Any, location: str, config: Any, prequantized: Prequantized | None = None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Load a model as transformers does, with its report. A block's matrix that is no view of a file is deferred."""
    options |= {"config": config, "output_loading_info": True}
    is_converted = prequantized or _joins_experts(config)
    tensors = StoredFiles(location, options.get("revision"), prequantized).tensors if is_converted else {}
    if prequantized and not tensors:
        raise InputError(f"{prequantized.what} is stored in {prequantized.format}, but not in safetensors files")
    if not tensors:
        loaded: tuple[Any, dict[str, Any]] = auto_class.from_pretrained(location, **options)
        return loaded
    model, report = _from_tensors(auto_class, tensors, **options)
    model.name_or_path = model.config.name_or_path = location
    if model.can_generate():
        model.generation_config = _generation_config(location, options.get("revision")) or model.generation_config
    return model, report


def load_into_memory(auto_class: Any, location: str, config: Any, **options: Any) -> Any:
    """Load a model that is to run as it is. One that is stored quantised is unpacked as it is for training."""
    if not (prequantized := Prequantized.taken_from(config := copy.deepcopy(config), location)):
        return auto_class.from_pretrained(location, config=config, **options)
    model, _ = from_pretrained(auto_class, location, config, prequantized, **options)
    for weight in model.parameters():
        weight.data = plain(weight.data)
    return model


def _joins_experts(config: Any) -> bool:
    """Whether transformers copies weights of this architecture as it loads them, to stack or transpose them."""
    rules = (get_checkpoint_conversion_mapping(part.model_type) or () for part in (config, config.get_text_config()))
    steps = (step for own in rules for rule in own for step in getattr(rule, "operations", ()))
    return any(isinstance(step, MergeModulelist | Transpose) for step in steps)


def _from_tensors(
    auto_class: Any,
    tensors: dict[str, Tensor],
    config: Any,
    trust_remote_code: bool = False,
    revision: str | None = None,
    **options: Any,
) -> tuple[Any, dict[str, Any]]:
    has_own_code = trust_remote_code and auto_class.__name__ in (getattr(config, "auto_map", None) or {})
    code = {"code_revision": revision} if has_own_code else {}
    with torch.device("meta"):  # An Auto class loads only from a location. This finds the class and its own config.
        empty = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **code)
    empty.config.dtype = config.dtype or config.get_text_config().dtype
    stored = {name: Loading.wrapping(tensor) if tensor.ndim > 1 else tensor for name, tensor in tensors.items()}
    model, report = type(empty).from_pretrained(None, config=empty.config, state_dict=stored, **options)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, Loading):
            tensor.finish(may_wait=isinstance(tensor, torch.nn.Parameter) and bool(_IN_A_BLOCK.search(name)))
    return model, report


def _generation_config(location: str, revision: str | None) -> GenerationConfig | None:
    with suppress(OSError):
        return GenerationConfig.from_pretrained(location, revision=revision)
    return None
