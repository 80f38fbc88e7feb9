"""Selects which of a model's own weights train, and which layers are adapted."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from kubetune_api.errors import InputError
from kubetune_api.spec import Spec
from kubetune_trainer.model.positions import segment_tables
from kubetune_trainer.model.weights.experts import routers
from kubetune_trainer.model.weights.vocabulary import token_tables

_READS_AS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "key": "query", "value": "query"}
_HALVES = (("gate_proj", "w1"), ("up_proj", "w3"))
_UNFUSED = {"gate_up_proj": (*_HALVES[0], *_HALVES[1]), "down_proj": ("w2",)}
"""The names that a stack's projections have where each expert is a module."""


def trained_in_full(model: Any, body: nn.Module, used: set[nn.Module], spec: Spec) -> list[Tensor]:
    """List the base weights that the job trains, before model.freeze is applied."""
    named = dict(model.named_parameters(remove_duplicate=False))
    if spec.adapter_type == "none" and not spec.model.train:
        return [weight for module in used for weight in module.parameters(recurse=False)]
    found = set(routers(model))
    hint = summary(name for name, module in model.named_modules() if module in found)
    require_matches("model.train", spec.model.train, named, hint and f". The routers are {hint}")
    chosen = matching(spec.model.train, named)
    if spec.adapter_type != "none":
        chosen += segment_tables(model)
    if spec.adapter.train_embeddings:
        norms = [module for module in body.modules() if "norm" in type(module).__name__.lower()]
        for module in (*token_tables(model), *norms):
            chosen += module.parameters(recurse=False)
    return chosen


def always_trained(model: Any, modules: Sequence[str], freeze: Sequence[str]) -> list[Tensor]:
    """List the weights of a new head or projector, which would stay random if frozen."""
    named = dict(model.named_parameters())
    inside = tuple(f"{module}." for module in modules)
    for part in freeze:
        if (names := [name for name in named if part in name]) and all(name.startswith(inside) for name in names):
            raise InputError(f"model.freeze: {part} is new in this model, and so has to train")
    return [weight for name, weight in named.items() if name.startswith(inside)]


def matching(parts: Sequence[str], named: Mapping[str, Tensor]) -> list[Tensor]:
    return [weight for name, weight in named.items() if any(part in name for part in parts)]


def require_matches(field: str, parts: Sequence[str], named: Mapping[str, Tensor], hint: str = "") -> None:
    for part in parts:
        if not matching([part], named):
            raise InputError(f"{field}: {part} is in no parameter's name{hint}. The names are like {summary(named, 4)}")


def targets(names: Sequence[str], stacks: Collection[str], wanted: Sequence[str]) -> list[str]:
    """Choose the layers that adapter.targetModules names. The `stacks` among them also go by their unfused names."""
    known = {name: [name] for name in names}
    for name in known.keys() & stacks:
        known[name] += _beside(name, _UNFUSED.get(name.rpartition(".")[2], ()))
    for target in wanted:
        if not any(_is_named(own, [target]) for own in known.values()):
            endings = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            hint = ". A router trains with model.train" if stacks and target.endswith(("gate", "router")) else ""
            raise InputError(
                f"adapter.targetModules: {target} matches no layer that can be adapted. Those are {endings}{hint}"
            )
    return [name for name in names if _is_named(known[name], wanted)]


def covers(names: Sequence[str], wanted: Iterable[str]) -> bool:
    return all(_is_named(names, [target]) for target in wanted)


def half_named(stack: str, wanted: Sequence[str] | None) -> int | None:
    """Return 0 or 1 where only the gate or only the up projection of a stack that holds both is named."""
    if not wanted or not stack.endswith(".gate_up_proj") or _is_named([stack], wanted):
        return None
    named = [half for half, endings in enumerate(_HALVES) if _is_named(_beside(stack, endings), wanted)]
    return named[0] if len(named) == 1 else None


def summary(names: Iterable[str], most: int = 12) -> str:
    """Abbreviate names for the log, giving those that differ only in a layer's number once."""
    examples: dict[str, list[str]] = {}
    for name in names:
        examples.setdefault(".".join(part for part in name.split(".") if not part.isdigit()), []).append(name)
    shown = [alike[0] + (f" (and {len(alike) - 1} alike)" if alike[1:] else "") for alike in examples.values()]
    return ", ".join([*shown[:most], "..."] if len(shown) > most else shown)


def _is_named(names: Iterable[str], wanted: Sequence[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for name in names for target in wanted)


def _beside(name: str, endings: Iterable[str]) -> list[str]:
    return [f"{name.rpartition('.')[0]}.{ending}" for ending in endings]


def input_of(name: str) -> str:
    """Name a linear layer's input, alike for the layers that by convention share theirs."""
    parent, _, own = name.rpartition(".")
    return f"{parent}.{_READS_AS.get(own, own)}"
