"""Loads an exported adapter without peft, which has no MoRA."""

from pathlib import Path
from typing import Any

from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.utils import PROCESSOR_NAME

from kubetune_api.errors import InputError
from kubetune_trainer.adapters.stored import StoredAdapter
from kubetune_trainer.model.linear import linear_layers, matrix_of, set_matrix
from kubetune_trainer.model.quantization import Quantization
from kubetune_trainer.model.variants.classifier import classifier_settings
from kubetune_trainer.storage.rundir import RunDirectory


def load_adapter(folder: Path, model: Any | None) -> Any:
    stored = StoredAdapter(folder, str(folder))
    model = _named_base(folder, stored) if model is None else model
    if getattr(model, "is_quantized", False):
        raise InputError("pass the base unquantised: it is rounded here as it was in training")
    dtypes = [weight.dtype for weight in model.parameters()]
    stored.load_extras(model)
    for weight, dtype in zip(model.parameters(), dtypes, strict=True):  # With no autocast, none may be widened.
        weight.data = weight.data.to(dtype)

    linear = linear_layers(model)
    if stored.record and stored.record.quantization != "none":
        for name in (name for name in linear if f"{name}.weight" not in stored.extras):
            merged_rank = stored.settings.rank if stored.record.merges and name in stored.layers else 0
            matrix = matrix_of(linear[name])
            rounded = Quantization(stored.record.quantization, merged_rank).round_trip(matrix, matrix.device)
            set_matrix(linear[name], rounded, matrix.dtype)
    layers = {name: stored.kind(linear[name], stored.settings) for name in stored.targets(linear)}
    stored.load_into(layers)
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    return model.eval()


def _named_base(folder: Path, stored: StoredAdapter) -> Any:
    base = stored.config["base_model_name_or_path"]
    if stored.record and stored.record.snapshot is not None:
        beside = RunDirectory(folder.resolve().parent).snapshot(stored.record.snapshot)
        base = beside if beside.is_dir() else base  # The run directory may have moved since the export.
    options: dict[str, Any] = {"revision": stored.config.get("revision")}
    if stored.record and stored.record.labels:
        options |= classifier_settings(stored.record.labels) | {"ignore_mismatched_sizes": True}
        model = AutoModelForSequenceClassification.from_pretrained(base, **options)
        model.config.get_text_config().pad_token_id = AutoTokenizer.from_pretrained(folder).pad_token_id
        return model
    sees = (folder / PROCESSOR_NAME).exists()
    return (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(base, **options)
