"""Everything that trains: the adapter's layers, the rows of new tokens, and any of the model's own weights."""

from typing import Any

import torch
from torch import Tensor, nn

from kubetune_api.errors import InputError
from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.adapters import selection
from kubetune_trainer.adapters.kinds import KINDS
from kubetune_trainer.adapters.layer import AdaptedLinear, Start
from kubetune_trainer.adapters.new_rows import new_rows_for
from kubetune_trainer.adapters.stored import FIELD, StoredAdapter
from kubetune_trainer.liveness import beat
from kubetune_trainer.model.base import Base
from kubetune_trainer.model.linear import linear_layers, matrix_of, set_matrix
from kubetune_trainer.model.placement import place
from kubetune_trainer.model.quantization import Quantization, QuantizedLinear
from kubetune_trainer.seeding import derive_seed


class Adapter:
    """It is built beside a model as `Base.load` gives it. Training installs it in that model; an export does not."""

    def __init__(self, model: Any, base: Base, snapshot: int | None) -> None:
        self._model, self._spec = model, base.manifest.spec
        self.merges = self._merges_in(snapshot)
        self._stored = StoredAdapter.named_by(base)
        self._kind = KINDS.get(self._spec.adapter_type, AdaptedLinear)
        own = dict(model.named_parameters(remove_duplicate=False))
        brought = self._stored.extras if self._stored else {}
        if self._stored:
            self._stored.load_extras(model)
        body, freeze = base.body(model), self._spec.model.freeze
        for weight in (*selection.trained_in_full(model, body, self._spec), *(own[n] for n in brought if n in own)):
            weight.requires_grad_(True)
        for weight in selection.matching(freeze, own):
            weight.requires_grad_(False)
        for weight in selection.always_trained(model, base.new_modules(model), freeze):
            weight.requires_grad_(True)
        self.carried: dict[str, nn.Parameter] = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad or name in brought
        }
        """The model's own weights that are no longer as the base has them."""

        linear = linear_layers(model)
        self._frozen_layers = {name: layer for name, layer in linear.items() if f"{name}.weight" not in self.carried}
        self.layers = self._build_layers(linear, set(body.modules()))
        self.new_rows = new_rows_for(model, base.new_ids)

        selection.require_matches("model.freeze", freeze, own | self._added())
        for added in selection.matching(freeze, self._added()):
            added.requires_grad_(False)
        if not self.trained():
            raise InputError("model.freeze leaves nothing to train")

    def _merges_in(self, snapshot: int | None) -> int:
        return (snapshot or 0) // self._spec.relora.every if self._spec.relora else 0

    def _build_layers(self, linear: dict[str, nn.Module], body: set[nn.Module]) -> dict[str, AdaptedLinear]:
        if self._spec.adapter_type == "none":
            return {}
        settings = AdapterSpec.model_validate(self._spec.resolved()["adapter"])
        names = selection.targets(linear, settings.target_modules)
        if not settings.target_modules:
            names = [name for name in names if linear[name] in body]
        if self._stored:
            if settings.target_modules and set(names) != self._stored.layers.keys():
                raise InputError(f"adapter.targetModules names other layers than the adapter in {FIELD} has")
            settings, names = self._stored.reconciled(self._spec, settings), self._stored.targets(self._frozen_layers)
        if not (names := [name for name in names if name in self._frozen_layers]):
            raise InputError("no layer is left to adapt, since model.train trains them in full. Set adapter.type: none")
        return {name: self._kind(linear[name], settings) for name in names}

    # Its tensors

    def layer_tensors(self) -> dict[str, Tensor]:
        return {f"{name}.{key}": t for name, layer in self.layers.items() for key, t in layer.own_tensors().items()}

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds."""
        return self._added() | self.carried

    def trained(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors().items() if tensor.requires_grad}

    def _added(self) -> dict[str, Tensor]:
        once = {id(rows): name for name, rows in reversed(self.new_rows.items())}
        return self.layer_tensors() | {f"{name}.new_rows": self.new_rows[name].rows for name in once.values()}

    # Training

    def install(self, device: torch.device, dtype: torch.dtype, total_steps: int) -> None:
        """Make the model the one that trains: quantised, adapted, on its device and in its type."""
        self._total_steps = total_steps
        self._kind.check_length(self._spec.adapter, total_steps)
        for name, quantization in self.quantized().items():
            self._frozen_layers[name] = QuantizedLinear(self._frozen_layers[name], quantization, device, dtype)
            self._model.set_submodule(name, self._frozen_layers[name])
        for name, layer in self.layers.items():
            layer.base = self._frozen_layers[name]
            self._model.set_submodule(name, layer)
        for name, rows in self.new_rows.items():
            rows.install(self._model.get_submodule(name))
        place(self._model, self.tensors().values(), device, dtype)

    def start(self) -> None:
        """Give the layers the weights that they have at the start of the run, or just after the last merge."""
        seed, mora_types = self._spec.training.seed, self._spec.relora.mora_types if self._spec.relora else 2
        for name, layer in self.layers.items():
            generator = torch.Generator().manual_seed(derive_seed(seed, "adapter", self.merges, name))
            layer.reset(Start(generator, self.merges, mora_types))
        if self._stored and not self.merges:
            self._stored.load_into(self.layers)

    @torch.no_grad()
    def restart_on(self, master: Any, snapshot: int | None) -> None:
        """Round each adapted layer's frozen weight afresh from the plain model of a snapshot, and start again."""
        self.merges = self._merges_in(snapshot)
        quantized = self.quantized()
        for name, layer in self.layers.items():
            if name in quantized:
                layer.base.pack(master.get_submodule(name), quantized[name])
            else:
                layer.base.weight.copy_(master.get_submodule(name).weight)
        self.start()

    def penalty(self) -> Tensor | None:
        return self._kind.penalty(list(self.layers.values()))

    def after_update(self, step: int) -> None:
        self._kind.after_update(list(self.layers.values()), step, self._total_steps)

    # Merging

    def quantized(self) -> dict[str, Quantization]:
        """How each quantised layer is held."""
        if (kind := self._spec.model.quantization) == "none":
            return {}
        merged = {name: layer.spec.rank for name, layer in self.layers.items() if self.merges}
        return {name: Quantization(kind, merged.get(name, 0)) for name in self._frozen_layers}

    def round_as_trained(self, model: Any, device: torch.device, adapted_only: bool = False) -> None:
        """Give a plain model the matrices that a quantised one computes with."""
        for name, quantization in self.quantized().items():
            if name in self.layers or not adapted_only:
                layer = model.get_submodule(name)
                set_matrix(layer, quantization.round_trip(matrix_of(layer), device), torch.float32)

    @torch.no_grad()
    def merge_into(self, model: Any, dtype: torch.dtype) -> None:
        """Make a plain model compute what was trained. Each weight is computed in float32 and rounded once."""
        for name, layer in self.layers.items():
            plain, device = model.get_submodule(name), next(layer.parameters()).device
            set_matrix(plain, layer.merged(matrix_of(plain).to(device, torch.float32)), dtype)
            beat()
        for name, weight in model.named_parameters():
            weight.data = self.carried.get(name, weight).data.to("cpu", dtype if weight.is_floating_point() else None)
        for name, rows in self.new_rows.items():
            table = model.get_submodule(name).weight
            table.data = rows(table)
