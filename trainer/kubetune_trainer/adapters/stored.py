"""An adapter as peft stores it, read back."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from torch import Tensor, nn

from kubetune_api.errors import InputError
from kubetune_api.spec import Spec
from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.adapters.kinds import KINDS
from kubetune_trainer.adapters.layer import AdaptedLinear
from kubetune_trainer.hub import loading
from kubetune_trainer.inputs import on_disk
from kubetune_trainer.model.base import Base
from kubetune_trainer.model.tensors import load_over, read_tensors
from kubetune_trainer.storage.rundir import SNAPSHOTS

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
FIELD = "adapter.from"

_UNSUPPORTED = ("alpha_pattern", "layer_replication", "lora_bias", "alora_invocation_tokens", "trainable_token_indices")


class StoredAdapter:
    def __init__(self, folder: Path) -> None:
        with loading(f"{FIELD}: {folder} is not an adapter"):
            self.config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
            self.settings = _settings(self.config)
            tensors = {name.removeprefix(PREFIX): tensor for name, tensor in read_tensors(folder / WEIGHTS).items()}
        self.kind = KINDS[str(self.settings.type)]
        own_names = list(self.kind.peft_names.values())
        layers = [name.removesuffix(f".{own_names[0]}") for name in tensors if name.endswith(f".{own_names[0]}")]
        with loading(f"{FIELD}: {folder} lacks a tensor"):
            self.layers = {layer: {own: tensors.pop(f"{layer}.{own}") for own in own_names} for layer in layers}
        self.extras: dict[str, Tensor] = {name.replace(".base_layer", ""): tensor for name, tensor in tensors.items()}
        """The model's own tensors that were trained beside the adapter."""

    @classmethod
    def named_by(cls, base: Base) -> "StoredAdapter | None":
        """The adapter that a job continues, if any."""
        if not (name := base.manifest.spec.adapter.from_):
            return None
        with loading(f"{FIELD}: {name} cannot be downloaded"):
            folder = on_disk(base.manifest, name) or snapshot_download(
                name, revision=base.inputs.adapter_commit, allow_patterns=[CONFIG, WEIGHTS]
            )
        stored = cls(Path(folder))
        if (snapshot := stored.snapshot) and snapshot.parts[-2:] != Path(base.location).resolve().parts[-2:]:
            raise InputError(f"{FIELD}: {name} means something only on its snapshot. Set model.name to {snapshot}")
        return stored

    @property
    def snapshot(self) -> Path | None:
        """The base that it was trained on, where that is a run's snapshot."""
        base = Path(self.config.get("base_model_name_or_path") or "")
        return base if base.is_absolute() and base.parent.name == SNAPSHOTS else None

    def reconciled(self, spec: Spec, resolved: AdapterSpec) -> AdapterSpec:
        """The job's settings with this adapter's shape. A value that the job really chose must agree with it."""
        if (
            not issubclass(KINDS[spec.adapter_type], self.kind)
            or KINDS[spec.adapter_type].peft_names != self.kind.peft_names
        ):
            raise InputError(f"{FIELD} holds a {self.settings.type} adapter. Set adapter.type: {self.settings.type}")
        shape = {name: getattr(self.settings, name) for name in self.settings.model_fields_set - {"type"}}
        defaults = spec.dependent_defaults()
        for name, value in shape.items():
            alias, ours = str(AdapterSpec.model_fields[name].alias), getattr(resolved, name)
            chosen = alias in resolved.changed() and ours != defaults.get(("adapter", alias))
            if ours != value and (chosen or (name == "mora_type" and spec.relora)):
                raise InputError(f"adapter.{alias} is {ours:g}, but the adapter in {FIELD} has {value:g}")
        return resolved.model_copy(update=shape)

    def targets(self, linear: dict[str, nn.Module]) -> list[str]:
        if absent := [name for name in self.layers if name not in linear]:
            raise InputError(f"{FIELD} adapts {absent[0]}, which is not a layer of this model that can be adapted")
        return [name for name in linear if name in self.layers]

    def load_extras(self, model: Any) -> None:
        own = model.state_dict(keep_vars=True)
        if self.config.get("modules_to_save") and not self.config.get("ensure_weight_tying"):
            replaced = {id(own[name]) for name in self.extras if name in own}
            if left := [name for name, tensor in own.items() if id(tensor) in replaced and name not in self.extras]:
                raise InputError(f"{FIELD} was trained with {left[0]} untied, but the model ties it")
        load_over(model, self.extras, FIELD)

    def load_into(self, layers: dict[str, AdaptedLinear]) -> None:
        for name, layer in layers.items():
            layer.load_peft_tensors(self.layers[name], f"{FIELD}: {name}")


def _settings(config: dict[str, Any]) -> AdapterSpec:
    unsupported = [name for name in _UNSUPPORTED if config.get(name)]
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        unsupported.append("init_lora_weights")  # The others change the base model as well.
    match config["peft_type"]:
        case "LORA":
            unsupported += ["rank_pattern"] * bool(config.get("rank_pattern"))
            alpha = config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
            values = {"type": "dora" if config.get("use_dora") else "lora", "rank": config["r"], "alpha": alpha}
        case "ADALORA":
            ranks = {"rank": config["target_r"], "adaloraInitialRank": config["init_r"]}
            values = {"type": "adalora", "alpha": config["lora_alpha"]} | ranks
        case "MORA":
            values = {"type": "mora", "rank": config["r"], "moraType": config["mora_type"]}
        case other:
            raise InputError(f"{FIELD}: a {other} adapter cannot be continued")
    if unsupported:
        raise InputError(f"{FIELD}: an adapter that sets {unsupported[0]} cannot be continued")
    return AdapterSpec.model_validate(values)
