"""Loads an export, whether it is a model or an adapter. It does without peft, which has no MoRA."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import PROCESSOR_NAME

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import AdapterRecord
from kubetune_trainer.adapters.kinds import adapt
from kubetune_trainer.adapters.stored import StoredAdapter
from kubetune_trainer.model.variants.classifier import classifier_settings
from kubetune_trainer.model.weights.balancing import switch_balancing
from kubetune_trainer.model.weights.config import generating_class
from kubetune_trainer.model.weights.experts import expert_stacks, router_modules
from kubetune_trainer.model.weights.linear import linear_layers, matrix_of, set_matrix
from kubetune_trainer.model.weights.loading import load_into_memory
from kubetune_trainer.model.weights.multimodal import text_modules
from kubetune_trainer.model.weights.quantization import Quantization
from kubetune_trainer.model.weights.rounding import round_stochastically
from kubetune_trainer.storage.rundir import ADAPTER, MODEL, RunDirectory


def job_that_exported(folder: Path) -> Manifest | None:
    """Return the manifest of an export's run, which is known only while it lies in its run directory."""
    run = RunDirectory(folder.absolute().parent)
    return run.manifest() if folder.absolute().name in (MODEL, ADAPTER) and run.record() else None


def load_adapter(folder: Path, model: Any | None, trust_remote_code: bool | None) -> Any:
    stored = StoredAdapter(folder, str(folder))
    if model is None:
        if trust_remote_code is None:
            job = job_that_exported(folder)
            trust_remote_code = bool(job and job.spec.model.trust_remote_code)
        model = _named_base(folder, stored, trust_remote_code)
    if getattr(model, "is_quantized", False):
        raise InputError("pass the base unquantised: it is rounded here as it was in training")
    stored.adopt_names(model)
    dtypes = [weight.dtype for weight in model.parameters()]
    stored.load_extras(model)
    for (name, weight), dtype in zip(model.named_parameters(), dtypes, strict=True):
        weight.data = round_stochastically(weight.data, dtype, name)  # With no autocast, none may be widened.

    if stored.record and stored.record.quantization != "none":
        used = set(model.modules()) if (folder / PROCESSOR_NAME).exists() else text_modules(model)
        _round_as_in_training(model, used, stored, stored.record)
    frozen = linear_layers(model) | expert_stacks(model)
    own = {name: stored.of_layer(name, stored.settings) for name in stored.targets(frozen)}
    layers = {name: adapt(stored.type, name, frozen[name], settings) for name, settings in own.items()}
    stored.load_into(layers)
    for name, layer in layers.items():
        layer.install(model, name)
    return model.eval()


def _round_as_in_training(model: Any, used: set[nn.Module], stored: StoredAdapter, record: AdapterRecord) -> None:
    def rounded(name: str, matrices: Tensor) -> Tensor:
        merged_rank = stored.of_layer(name, stored.settings).rank if record.merges and name in stored.layers else 0
        return Quantization(record.quantization, merged_rank).round_trip(matrices, matrices.device)

    routers = router_modules(model) if record.quantized_experts else set()
    for name, layer in linear_layers(model).items():
        if layer in used and layer not in routers and f"{name}.weight" not in stored.extras:
            set_matrix(layer, rounded(name, matrix_of(layer)), matrix_of(layer).dtype)
    for name, stack in expert_stacks(model).items():
        if record.quantized_experts and stack.experts in used and name not in stored.extras:
            stack.weight.data = stack.oriented(rounded(name, stack.matrices())).to(stack.weight.dtype).contiguous()


def _named_base(folder: Path, stored: StoredAdapter, trust_remote_code: bool) -> Any:
    base = stored.config["base_model_name_or_path"]
    if stored.record and stored.record.snapshot is not None:
        beside = RunDirectory(folder.resolve().parent).snapshot(stored.record.snapshot)
        base = beside if beside.is_dir() else base  # The run directory may have moved since the export.
    labels = stored.record.labels if stored.record else None
    model = _load_model(base, labels, revision=stored.config.get("revision"), trust_remote_code=trust_remote_code)
    if labels:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return model


def _load_model(location: Path | str, labels: list[str] | None, **options: Any) -> Any:
    """Load a model as the class that it was saved from, or as a classifier of these labels."""
    config = AutoConfig.from_pretrained(location, **options)
    switch_balancing(config, on=False)
    if labels:
        config.update(classifier_settings(labels))
    classifies = labels or any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    auto_class = AutoModelForSequenceClassification if classifies else generating_class(config)
    return load_into_memory(auto_class, str(location), config, ignore_mismatched_sizes=bool(labels), **options)
