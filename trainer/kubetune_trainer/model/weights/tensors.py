"""Loads named tensors from files, and into a model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from kubetune_api.errors import DivergedError, InputError
from kubetune_trainer.inputs.hub import load
from kubetune_trainer.model.weights.loading import from_pretrained


def load_pretrained(
    auto_class: Any, location: str, what: str, may_be_absent: Callable[[Any], list[str]], **options: Any
) -> Any:
    """Load a model, and refuse missing weights outside `may_be_absent`, which transformers would initialise."""
    model, report = load(
        f"{what} has no weights that load",
        lambda: from_pretrained(auto_class, location, ignore_mismatched_sizes=True, **options),
    )
    spared = tuple(f"{name}." for name in may_be_absent(model))
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if needed := sorted(name for name in absent if not name.startswith(spared)):
        raise InputError(
            f"{what} has no weights that fit {len(needed)} tensors of the model, such as {needed[0]}. "
            "Check that name, and model.config"
        )
    return model


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, or a folder of them."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise FileNotFoundError(f"{path} holds no safetensors file")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def under_own_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert stored tensors to the model's own names and shapes, which only loading them reveals."""
    if tensors.keys() <= model.state_dict().keys():
        return tensors
    twin, report = type(model).from_pretrained(None, config=model.config, state_dict=tensors, output_loading_info=True)
    loaded = {name: tensor for name, tensor in twin.state_dict().items() if name not in report["missing_keys"]}
    return loaded | dict.fromkeys(report["unexpected_keys"], torch.empty(0))


def load_over(model: Any, tensors: Mapping[str, Tensor], field: str) -> None:
    own, loaded = model.state_dict(keep_vars=True), dict[int, str]()
    for name, tensor in tensors.items():
        target = own.get(name)
        if target is None:
            raise InputError(f"{field}: {name} matches no tensor of the model, whose names are like {next(iter(own))}")
        twin = loaded.setdefault(id(target), name)
        if twin != name and not torch.equal(tensor, tensors[twin]):
            raise InputError(f"{field}: {name} and {twin} differ, but the model ties them together")
        assign(target, tensor, f"{field}: {name}")


@torch.no_grad()
def assign(target: Tensor, value: Tensor, what: str) -> None:
    """Copy with no broadcasting and no rounding: the target's type widens if it has to."""
    if target.shape != value.shape:
        raise InputError(f"{what} has the shape {list(value.shape)}, but the model needs {list(target.shape)}")
    target.data = target.data.to(torch.promote_types(target.dtype, value.dtype))
    target.copy_(value)


def require_finite(tensors: Mapping[str, Tensor], step: int) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise DivergedError(
                f"training diverged by step {step}: {name} is no longer finite. Lower training.learningRate"
            )
