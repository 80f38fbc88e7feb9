"""Reads an adapter in peft's format."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig

from kubetune_api.errors import InputError
from kubetune_api.records import FORMAT_VERSION, AdapterRecord
from kubetune_api.spec import Spec
from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.adapters.experts import peft_layer_names
from kubetune_trainer.adapters.kinds import KINDS
from kubetune_trainer.adapters.layer import AdaptedLinear
from kubetune_trainer.adapters.lora import GATE_UP
from kubetune_trainer.inputs.hub import hub_errors, load
from kubetune_trainer.inputs.pinning import on_disk
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.weights.experts import expert_stacks
from kubetune_trainer.model.weights.multimodal import renamed, unwrapped
from kubetune_trainer.model.weights.tensors import load_over, read_tensors
from kubetune_trainer.storage.metadata import read_snapshot_metadata

CONFIG, WEIGHTS, ADAPTER_RECORD = "adapter_config.json", "adapter_model.safetensors", "kubetune.json"
PREFIX = "base_model.model."
FIELD = "adapter.from"

_PATTERNS = (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
_UNSUPPORTED = ("layer_replication", "lora_bias", "alora_invocation_tokens", "trainable_token_indices")


class StoredAdapter:
    def __init__(self, folder: Path, label: str) -> None:
        """Read the folder. Error messages call the adapter by `label`."""
        self._label = label
        with hub_errors(f"{label} is not an adapter"):
            self.record = (
                AdapterRecord.model_validate_json((folder / ADAPTER_RECORD).read_bytes())
                if (folder / ADAPTER_RECORD).exists()
                else None
            )
            self.config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
            self.settings = _settings(self.config, label)
            fused = {key: rules[GATE_UP] for key, name in _PATTERNS if GATE_UP in (rules := _rules(self.config, name))}
            self._of_gate_up = _settings(self.config | fused, label)
            tensors = {name.removeprefix(PREFIX): tensor for name, tensor in read_tensors(folder / WEIGHTS).items()}
        if self.record and self.record.format_version > FORMAT_VERSION:
            raise InputError(f"{label} was written by a newer kubetune. Upgrade to open it")
        self.type = self.record.type if self.record else str(self.settings.type)
        self.kind = KINDS[self.type]
        own_names = list(self.kind.peft_names.values())
        layers = [name.removesuffix(f".{own_names[0]}") for name in tensors if name.endswith(f".{own_names[0]}")]
        with hub_errors(f"{label} lacks a tensor"):
            self.layers = {layer: {own: tensors.pop(f"{layer}.{own}") for own in own_names} for layer in layers}
        self.extras: dict[str, Tensor] = {name.replace(".base_layer", ""): tensor for name, tensor in tensors.items()}
        """The model's own tensors that were trained beside the adapter."""

    @classmethod
    def named_by(cls, base: ModelSource) -> "StoredAdapter | None":
        """Load the adapter that adapter.from names, if any."""
        if not (name := base.manifest.spec.adapter.from_):
            return None
        commit, files = base.inputs.adapter_commit, [CONFIG, WEIGHTS, ADAPTER_RECORD]
        folder = on_disk(base.manifest, name) or load(
            f"{FIELD}: {name} cannot be downloaded",
            lambda: snapshot_download(name, revision=commit, allow_patterns=files),
        )
        stored = cls(Path(folder), f"{FIELD}: {name}")
        if stored.record and stored.record.snapshot is not None:
            metadata = read_snapshot_metadata(Path(base.location))
            if not metadata or (metadata.run_id, metadata.step) != (stored.record.run_id, stored.record.snapshot):
                snapshot = stored.config["base_model_name_or_path"]
                raise InputError(f"{FIELD}: {name} means something only on its snapshot. Set model.name to {snapshot}")
        return stored

    def reconciled(self, spec: Spec, resolved: AdapterSpec) -> AdapterSpec:
        """Return the job's settings with this adapter's shape. A value that the job set itself must agree with it."""
        if spec.adapter_type != self.type:
            raise InputError(f"{self._label} is a {self.type} adapter. Set adapter.type: {self.type}")
        shape = {name: getattr(self.settings, name) for name in self.settings.model_fields_set - {"type"}}
        defaults = spec.dependent_defaults()
        for name, value in shape.items():
            alias, ours = str(AdapterSpec.model_fields[name].alias), getattr(resolved, name)
            chosen = alias in resolved.changed() and ours != defaults.get(("adapter", alias))
            if ours != value and (chosen or (name == "mora_type" and spec.relora)):
                raise InputError(f"adapter.{alias} is {ours:g}, but the adapter in {FIELD} has {value:g}")
        return resolved.model_copy(update=shape)

    def of_layer(self, name: str, settings: AdapterSpec) -> AdapterSpec:
        """Return one layer's settings. peft doubles the rank and alpha where it has fused gate and up."""
        own = self._of_gate_up.model_dump(include={"rank", "alpha"}) if re.fullmatch(GATE_UP, name) else {}
        return settings.model_copy(update=own)

    def require_architecture(self, config: Any) -> None:
        """Refuse a model of another architecture, even if its layers have the same names and shapes."""
        ours, theirs = config.get_text_config().model_type, self.record and self.record.model_type
        if (theirs := theirs or self._model_type_of_base()) and theirs != ours:
            base = self.config["base_model_name_or_path"]
            raise InputError(
                f"{self._label} was trained on {base}, a {theirs} model, and model.name is a {ours} model. "
                "Set model.name to the adapter's base"
            )

    def _model_type_of_base(self) -> str | None:
        """Look up the model type of the adapter's base. Returns None if that cannot be reached."""
        with suppress(Exception):
            base, revision = self.config["base_model_name_or_path"], self.config.get("revision")
            config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
            return str(config.get_text_config().model_type)
        return None

    def adopt_names(self, model: Any) -> None:
        """Name its tensors as this model does, which may be a multimodal model or only the language model of one."""
        wanted = tuple(f".{unwrapped(name)}" for name in self.config.get("target_parameters") or ())
        stacks = peft_layer_names([name for name in expert_stacks(model) if f".{name}".endswith(wanted)])
        wrappers = {wrapper: name for name, wrapper in stacks.items()}
        names = renamed([*self.layers, *self.extras], [*dict(model.named_modules()), *model.state_dict(), *wrappers])
        names = {stored: wrappers.get(own, own) for stored, own in names.items()}
        self.layers = {names[name]: tensors for name, tensors in self.layers.items()}
        self.extras = {names[name]: tensor for name, tensor in self.extras.items()}

    def targets(self, linear: Collection[str]) -> list[str]:
        if absent := [name for name in self.layers if name not in linear]:
            raise InputError(
                f"{self._label} adapts {absent[0]}, which is not a layer of this model that can be adapted"
            )
        return [name for name in linear if name in self.layers]

    def load_extras(self, model: Any) -> None:
        own = model.state_dict(keep_vars=True)
        if self.config.get("modules_to_save") and not self.config.get("ensure_weight_tying"):
            replaced = {id(own[name]) for name in self.extras if name in own}
            if left := [name for name, tensor in own.items() if id(tensor) in replaced and name not in self.extras]:
                raise InputError(f"{self._label} was trained with {left[0]} untied, but the model ties it")
        load_over(model, self.extras, self._label)

    def load_into(self, layers: dict[str, AdaptedLinear]) -> None:
        for name, layer in layers.items():
            layer.load_peft_tensors(self.layers[name], f"{self._label}: {name}")


def _rules(config: dict[str, Any], pattern: str) -> dict[str, Any]:
    return config.get(pattern) or {}


def _settings(config: dict[str, Any], label: str) -> AdapterSpec:
    unsupported = [name for name in _UNSUPPORTED if config.get(name)]
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        unsupported.append("init_lora_weights")  # The others change the base model as well.
    match config["peft_type"]:
        case "LORA":
            unsupported += [pattern for _, pattern in _PATTERNS if _rules(config, pattern).keys() - {GATE_UP}]
            alpha = config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
            values = {"type": "dora" if config.get("use_dora") else "lora", "rank": config["r"], "alpha": alpha}
        case "ADALORA":
            unsupported += ["alpha_pattern"] * bool(config.get("alpha_pattern"))
            ranks = {"rank": config["target_r"], "adaloraInitialRank": config["init_r"]}
            values = {"type": "adalora", "alpha": config["lora_alpha"]} | ranks
        case "MORA":
            values = {"type": "mora", "rank": config["r"], "moraType": config["mora_type"]}
        case other:
            raise InputError(f"{label} is a {other} adapter, which is not supported")
    if unsupported:
        raise InputError(f"{label} sets {unsupported[0]}, which is not supported")
    return AdapterSpec.model_validate(values)
