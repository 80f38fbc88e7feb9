"""RoPE scaling. transformers computes the frequencies; this sets them up, and keeps rows from affecting each other."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from kubetune_api.errors import InputError
from kubetune_api.spec.model import RopeScaling
from kubetune_trainer.inputs.hub import hub_errors


def has_rope(config: Any) -> bool:
    return bool(_rope(config)) and not getattr(config, "alibi", False)  # Falcon's config holds the settings of both.


def scale_rope(config: Any, scaling: RopeScaling, name: str) -> None:
    if not has_rope(config):
        raise InputError(f"model.ropeScaling: {name} is a {config.model_type} model, which has no RoPE to scale")
    rope, trained = config.rope_parameters, config.max_position_embeddings
    if "rope_type" not in rope:
        raise InputError(f"model.ropeScaling: {name} has a RoPE for each kind of layer. Set them in model.config")
    if rope["rope_type"] != "default":
        raise InputError(f"model.ropeScaling: {name} is already scaled, with {rope['rope_type']}")
    rope.update(rope_type=scaling.type, factor=float(scaling.factor))
    if scaling.type == "yarn":
        rope["original_max_position_embeddings"] = trained
    if scaling.type != "dynamic":  # There, max_position_embeddings is the length at which scaling sets in.
        config.max_position_embeddings = round(scaling.factor * trained)
    with hub_errors(f"model.ropeScaling: a {config.model_type} model does not take {scaling.type} scaling"):
        config.validate_rope()


def length_limit(config: Any) -> int:
    """Return the most tokens that a model is meant to train on, or 0 if it does not say."""
    limit, rope = getattr(config, "max_position_embeddings", 0) or 0, _rope(config)
    return round(limit * rope["factor"] if rope.get("rope_type") == "dynamic" else limit)


def longest_unscaled(config: Any) -> float:
    """Return the length past which a pass's RoPE frequencies depend on the largest position in it."""
    match _rope(config):
        case {"rope_type": "dynamic"}:
            return int(config.max_position_embeddings)
        case {"rope_type": "longrope", "original_max_position_embeddings": length}:
            return int(length)
    return math.inf


def rescaling_length(config: Any) -> float:
    """Return the length past which LongRoPE takes other frequencies, so that all cached keys are wrong."""
    return longest_unscaled(config) if _rope(config).get("rope_type") == "longrope" else math.inf


def forget_earlier_lengths(model: nn.Module) -> None:
    """Reset dynamic RoPE before each pass. It would keep the frequencies of the longest input so far."""

    def at_zero(value: Any) -> Any:
        is_positions = isinstance(value, Tensor) and not value.is_floating_point()
        return torch.zeros_like(value[..., :1]) if is_positions else value

    def rewind(rotary: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        rotary.forward(*map(at_zero, arguments), **{name: at_zero(value) for name, value in options.items()})

    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            module.register_forward_pre_hook(rewind, with_kwargs=True)


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}
