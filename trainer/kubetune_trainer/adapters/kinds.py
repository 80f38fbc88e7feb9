"""Each kind of adapter is one layer class."""

from kubetune_trainer.adapters.adalora import AdaloraLinear
from kubetune_trainer.adapters.layer import AdaptedLinear
from kubetune_trainer.adapters.lora import AsymmetricLinear, DoraLinear, LoraLinear
from kubetune_trainer.adapters.mora import MoraLinear

KINDS: dict[str, type[AdaptedLinear]] = {
    "lora": LoraLinear,
    "dora": DoraLinear,
    "adalora": AdaloraLinear,
    "asymmetric": AsymmetricLinear,
    "mora": MoraLinear,
}
