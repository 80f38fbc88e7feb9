"""Writes an adapter as peft stores it."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from kubetune_trainer.adapters.experts import LoraExperts, peft_layer_names
from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.adapters.stored import CONFIG, PREFIX, WEIGHTS
from kubetune_trainer.model.weights.multimodal import renamed


@torch.no_grad()
def write_peft_adapter(
    folder: Path, model: Any, served: Any, adapter: TrainableParams, task: str, base: str, revision: str | None
) -> None:
    """Write an adapter that was trained on `model` under the names of `served`, which may contain that model."""
    stacks = peft_layer_names([name for name, layer in adapter.layers.items() if isinstance(layer, LoraExperts)])
    tensors = {
        f"{stacks.get(name, name)}.{key}": tensor
        for name, layer in adapter.layers.items()
        for key, tensor in layer.peft_tensors().items()
    }
    whole_modules, beside = _trained_beside(model, adapter, [name.rpartition(".")[0] for name in stacks])
    modules = renamed(dict(model.named_modules()), dict(served.named_modules()))

    def as_served(name: str) -> str:
        owner = name
        while owner not in modules:
            owner = owner.rpartition(".")[0]
        return modules[owner] + name[len(owner) :] if owner else name

    first, linear = next(iter(adapter.layers.values())), adapter.layers.keys() - stacks
    layers = set(map(as_served, linear))
    config = first.peft_config(adapter.layers) | {
        "task_type": task,
        "base_model_name_or_path": base,
        "revision": revision,
        # Short names would match in the language model alone too, where peft would find none of these tensors.
        "target_modules": _target_names(served, layers) if layers == linear else sorted(layers),
        "modules_to_save": list(map(as_served, whole_modules)) or None,
        "lora_dropout": first.spec.dropout,
        "fan_in_fan_out": isinstance(first.base, Conv1D),
        "inference_mode": True,
    }
    if stacks:  # peft refuses to load these with dropout.
        config |= {"target_parameters": sorted(map(as_served, stacks)), "lora_dropout": 0.0}
    # Copies, since a tied head and its embeddings are stored under both names.
    stored = {
        PREFIX + as_served(name): tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in (tensors | beside).items()
    }
    save_file(stored, folder / WEIGHTS, metadata={"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _target_names(model: Any, layers: set[str]) -> list[str]:
    """Choose `target_modules` that match exactly the adapted layers: short names where those are enough."""
    endings = {name.rpartition(".")[2] for name in layers}
    picked = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in endings}
    has_experts = any(weight.ndim == 3 for weight in model.parameters())  # peft would take up_proj to mean theirs
    return sorted(endings if picked == layers and not has_experts else layers)


def _trained_beside(model: Any, adapter: TrainableParams, experts: list[str]) -> tuple[list[str], dict[str, Tensor]]:
    """Return peft's `modules_to_save`, and the base model's own tensors that were trained.

    `experts` names the module of each adapted stack.
    """
    fully_trained = {id(weight) for weight in adapter.fully_trained.values()}
    modules: list[str] = []
    tensors: dict[str, Tensor] = {}
    for name, module in model.named_modules():
        own = {key: weight for key, weight in module.named_parameters(recurse=False) if id(weight) in fully_trained}
        if name in adapter.new_rows:
            own["weight"] = adapter.new_rows[name](module.weight.float())
        if wrappers := (name in adapter.layers) + experts.count(name):
            own = {"base_layer." * wrappers + key: weight for key, weight in own.items()}
        elif own and not any(module.children()):
            modules.append(name)
            own = module.state_dict() | own
        tensors |= {f"{name}.{key}": weight for key, weight in own.items()}
    return modules, tensors
