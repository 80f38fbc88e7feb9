"""What a mixture of experts' config and routers say of its balancing loss."""

from typing import Any

from torch import nn

from kubetune_api.base import leaves
from kubetune_api.errors import InputError
from kubetune_api.spec.model import ModelSpec

_SWITCH = "output_router_logits"
_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")
BALANCING_SETTINGS = (_SWITCH, *_COEFFICIENTS)
_NOT_COMPUTED = ("router_z_loss_coef", "aux_loss_alpha")


def balancing_coefficient(settings: Any) -> float:
    """Return the weight of the balancing loss, which is zero unless a language model's config asks for it."""
    return (_coefficient(settings) or 0.0) if getattr(settings, _SWITCH, False) else 0.0


def switch_balancing(config: Any, on: bool) -> None:
    """While it is on, a model takes the loss in every pass, over all rows at once, and fails to generate."""
    for part in (config, config.get_text_config()):
        if hasattr(part, _SWITCH):
            setattr(part, _SWITCH, on)


def refuse_idle_router_settings(spec: ModelSpec, config: Any) -> None:
    """Refuse a setting of the router's loss in model.config that would have no effect."""
    settings = config.get_text_config()
    for name, value in leaves(spec.config, "model.config"):
        key = name.rpartition(".")[2]
        if value and (key in _NOT_COMPUTED or (key in BALANCING_SETTINGS and _coefficient(settings) is None)):
            raise InputError(f"{name}: transformers defines no such loss for this model, so this would have no effect")
        if value and key in _COEFFICIENTS and not getattr(settings, _SWITCH, False):
            raise InputError(f"{name} has no effect unless {_SWITCH} is true. Set that beside it")


def router_outputs(model: Any) -> dict[nn.Module, int]:
    """Find the modules that the model declares to give its routers' logits, each with their place in its output."""
    found: dict[nn.Module, int] = {}
    for part in model.modules():
        declared = getattr(part, "can_record_outputs", {}).get("router_logits", [])
        for recorder in declared if isinstance(declared, list) else [declared]:
            place = f".{(getattr(recorder, 'layer_name', None) or '').strip('.')}."
            kind: Any = getattr(recorder, "target_class", recorder)
            for name, module in part.named_modules():
                is_placed = place == ".." or place in f".{name}."
                if is_placed and isinstance(module, kind):
                    found[module] = getattr(recorder, "index", 1)
    if not found:
        raise InputError(f"model.config.{_SWITCH}: this model does not declare its routers' logits. Set it to false")
    return found


def _coefficient(settings: Any) -> float | None:
    values = [getattr(settings, name) for name in _COEFFICIENTS if hasattr(settings, name)]
    return values[0] if values and hasattr(settings, "num_experts_per_tok") else None
