"""Each kind of adapter is one layer class, and another where it can go on fused experts."""

from torch import nn

from kubetune_api.errors import InputError
from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.adapters.adalora import AdaloraLinear
from kubetune_trainer.adapters.experts import AsymmetricExperts, LoraExperts
from kubetune_trainer.adapters.layer import AdaptedLinear
from kubetune_trainer.adapters.lora import AsymmetricLinear, DoraLinear, LoraLinear
from kubetune_trainer.adapters.mora import MoraLinear
from kubetune_trainer.adapters.selection import half_named
from kubetune_trainer.model.weights.experts import Stack

KINDS: dict[str, type[AdaptedLinear]] = {
    "lora": LoraLinear,
    "dora": DoraLinear,
    "adalora": AdaloraLinear,
    "asymmetric": AsymmetricLinear,
    "mora": MoraLinear,
}
ON_EXPERTS: dict[str, type[LoraExperts]] = {"lora": LoraExperts, "asymmetric": AsymmetricExperts}


def adapt(kind: str, name: str, base: nn.Module | Stack, settings: AdapterSpec) -> AdaptedLinear:
    """Build the adapter of a linear layer or of a stack."""
    if not isinstance(base, Stack):
        return KINDS[kind](base, settings)
    if kind not in ON_EXPERTS:
        raise InputError(
            f"adapter.type: {kind} cannot adapt fused experts, such as {name}. "
            f"Use {' or '.join(ON_EXPERTS)}, or name only other layers in adapter.targetModules"
        )
    return ON_EXPERTS[kind](base, settings, half_named(name, settings.target_modules))
