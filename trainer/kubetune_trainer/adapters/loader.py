"""Loads an exported adapter without peft, which has no MoRA."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from kubetune_trainer.adapters.stored import StoredAdapter
from kubetune_trainer.model.linear import linear_layers
from kubetune_trainer.storage.rundir import SNAPSHOTS


def load_adapter(folder: Path, model: Any | None) -> Any:
    stored = StoredAdapter(folder)
    if model is None:
        base = stored.config["base_model_name_or_path"]
        if stored.snapshot and (beside := folder.resolve().parent / SNAPSHOTS / stored.snapshot.name).is_dir():
            base = beside  # The run directory may have moved since the export.
        model = AutoModelForCausalLM.from_pretrained(base, revision=stored.config.get("revision"))
    dtypes = [weight.dtype for weight in model.parameters()]
    stored.load_extras(model)
    for weight, dtype in zip(model.parameters(), dtypes, strict=True):  # With no autocast, all must be of one type.
        weight.data = weight.data.to(dtype)
    linear = linear_layers(model)
    layers = {name: stored.kind(linear[name], stored.settings) for name in stored.targets(linear)}
    stored.load_into(layers)
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    return model.eval()
