"""Collects everything that trains: the adapter's layers, the rows of new tokens, and any of the model's own weights."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kubetune_api.errors import InputError
from kubetune_api.records import Origin
from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.adapters import selection
from kubetune_trainer.adapters.kinds import KINDS, ON_EXPERTS, adapt
from kubetune_trainer.adapters.layer import AdaptedLinear, AdapterInit
from kubetune_trainer.adapters.new_rows import new_rows_for
from kubetune_trainer.adapters.stored import FIELD, StoredAdapter
from kubetune_trainer.model.forward.experts import use_grouped_products
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.weights.experts import Stack, expert_stacks, router_modules, unfused_experts
from kubetune_trainer.model.weights.linear import linear_layers, matrix_of
from kubetune_trainer.model.weights.placement import Placement
from kubetune_trainer.model.weights.quantization import Quantization, QuantizedLinear, QuantizedStack
from kubetune_trainer.model.weights.rounding import round_stochastically
from kubetune_trainer.runtime.paging import release
from kubetune_trainer.runtime.seeding import derive_seed


class TrainableParams:
    """Built beside a plain model. Training installs the adapter layers in that model; an export does not."""

    def __init__(
        self, model: Any, base: ModelSource, snapshot: int | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        """Choose what trains. The frozen weights will compute on `device`, in `dtype`."""
        self._model, self._spec, self._device, self._dtype = model, base.manifest.spec, device, dtype
        self._stored = StoredAdapter.named_by(base)
        self._kind = KINDS.get(self._spec.adapter_type, AdaptedLinear)
        own = dict(model.named_parameters(remove_duplicate=False))
        if self._stored:
            self._stored.adopt_names(model)
            self._stored.load_extras(model)
        brought = self._stored.extras if self._stored else {}
        body, used, freeze = base.body(model), base.used_modules(model), self._spec.model.freeze
        in_full = selection.trained_in_full(model, body, used, self._spec)
        for weight in (*in_full, *(own[name] for name in brought if name in own)):
            weight.requires_grad_(True)
        for weight in selection.matching(freeze, own):
            weight.requires_grad_(False)
        for weight in selection.always_trained(model, base.new_modules(model), freeze):
            weight.requires_grad_(True)
        self.fully_trained: dict[str, nn.Parameter] = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad or name in brought
        }
        """The base model's own weights that train, or that a continued adapter brings: peft's `modules_to_save`."""

        linear = linear_layers(model)
        self._stacks = expert_stacks(model) if base.inputs.reaches_experts else {}
        self._frozen_layers: dict[str, Any] = {
            name: layer
            for name, layer in (linear | self._stacks).items()
            if self.weight_name(name) not in self.fully_trained
        }
        modules = linear | {name: stack.experts for name, stack in self._stacks.items()}
        self._used = {name for name, module in modules.items() if module in used}
        routers = router_modules(model) if self._stacks else set()
        self._routers = {name for name, module in linear.items() if module in routers}
        usual = set(body.modules()) - routers
        self.layers = self._build_layers({name: modules[name] for name in modules if name in self._used}, usual)
        self.new_rows = new_rows_for(model, sorted({*base.new_ids, *base.inputs.untrained_tokens}))
        self._enter_cycle(self._merges_in(snapshot, base.inputs.origin))
        for name, layer in self.layers.items():
            layer.rounding = partial(self._rounded, name)

        selection.require_matches("model.freeze", freeze, own | self._added())
        for added in selection.matching(freeze, self._added()):
            added.requires_grad_(False)
        if not self.trained():
            raise InputError("model.freeze leaves nothing to train")

    def _merges_in(self, snapshot: int | None, origin: Origin | None) -> int:
        if snapshot is None:
            return 0
        return (origin.merges if origin else 0) + (snapshot // self._spec.relora.every if self._spec.relora else 0)

    def _build_layers(self, used: dict[str, nn.Module], usual: set[nn.Module]) -> dict[str, AdaptedLinear]:
        if self._spec.adapter_type == "none":
            return {}
        settings = AdapterSpec.model_validate(self._spec.resolved()["adapter"])
        names = [name for name, module in used.items() if module in usual]
        if settings.target_modules:
            names = selection.targets(list(used), self._stacks, settings.target_modules)
        if self._spec.adapter_type not in ON_EXPERTS:  # Only a name that means nothing but experts is refused.
            linear = [name for name in names if name not in self._stacks]
            names = linear if selection.covers(linear, settings.target_modules or ()) else names
        if self._stored:
            if self._stacks.keys().isdisjoint(self._stored.layers):
                names = [name for name in names if name not in self._stacks]
            if settings.target_modules and set(names) != self._stored.layers.keys() & self._used:
                raise InputError(f"adapter.targetModules names other layers than the adapter in {FIELD} has")
            settings, names = self._stored.reconciled(self._spec, settings), self._stored.targets(self._frozen_layers)
        if not (names := [name for name in names if name in self._frozen_layers]):
            raise InputError("no layer is left to adapt, since model.train trains them in full. Set adapter.type: none")
        own = {name: self._stored.of_layer(name, settings) if self._stored else settings for name in names}
        return {name: adapt(self._spec.adapter_type, name, self._frozen_layers[name], own[name]) for name in names}

    # Its tensors

    def weight_name(self, layer: str) -> str:
        """Name the parameter of a linear layer. A stack of experts goes by that of its own."""
        return layer if layer in self._stacks else f"{layer}.weight"

    @property
    def experts_warning(self) -> str | None:
        """Says why the model has frozen experts that the job's adapter or quantisation passes over, if it has."""
        kind, is_quantized = self._spec.adapter_type, self._spec.model.quantization != "none"
        if (self.layers or is_quantized) and (unknown := set(unfused_experts(self._model)) - self.fully_trained.keys()):
            return f"The experts are neither adapted nor quantised: {min(unknown)} has a layout of its own"
        if self.layers and kind not in ON_EXPERTS and not self._stacks.keys().isdisjoint(self._frozen_layers):
            return f"The fused experts stay as they are: {kind} cannot adapt them, as lora can"
        return None

    def layer_tensors(self) -> dict[str, Tensor]:
        return {f"{name}.{key}": t for name, layer in self.layers.items() for key, t in layer.own_tensors().items()}

    def tensors(self) -> dict[str, Tensor]:
        """Return every tensor that a checkpoint holds, by name."""
        return self._added() | self.fully_trained

    def trained(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors().items() if tensor.requires_grad}

    def _added(self) -> dict[str, Tensor]:
        once = {id(rows): name for name, rows in reversed(self.new_rows.items())}
        return self.layer_tensors() | {f"{name}.new_rows": self.new_rows[name].rows for name in once.values()}

    def load(self, saved: Callable[[str, Tensor], Tensor]) -> None:
        """Load the adapter's tensors.

        The `fully_trained` weights, which may be the whole model, are left to the caller.
        """
        for name, tensor in self._added().items():
            tensor.data.copy_(saved(name, tensor))

    # Training

    def start(self) -> None:
        """Initialise the layers for the start of the run or of a ReLoRA cycle. Call it before `install`."""
        for name, layer in self.layers.items():
            layer.reset(self._init_for(name))
        if self._stored and not self.merges:
            self._stored.load_into(self.layers)

    def install(self, total_steps: int) -> Placement:
        """Put the quantised and adapted layers into the model.

        The returned `Placement` moves its weights to the device.
        """
        self._total_steps = total_steps
        self._kind.check_length(self._spec.adapter, total_steps)
        for name in self.quantized:
            plain, how = self._frozen_layers[name], (self._quantization(name), self._device, self._dtype)
            if isinstance(plain, Stack):
                QuantizedStack(plain, *how).install(plain)
            else:
                self._frozen_layers[name] = QuantizedLinear(plain, *how)
                self._model.set_submodule(name, self._frozen_layers[name])
        for name, layer in self.layers.items():
            layer.base, layer.rounding = self._frozen_layers[name], None
            layer.install(self._model, name)
        use_grouped_products(self._model)
        for first, *others in self.siblings():
            for layer in others:
                layer.dropout = first.dropout
        for name, rows in self.new_rows.items():
            rows.install(self._model.get_submodule(name))
        merged = {layer.weight: self.weight_name(name) for name, layer in self.layers.items() if self._holds_merges}
        return Placement(self._model, self.tensors().values(), merged, self._device, self._dtype)

    def siblings(self) -> list[list[AdaptedLinear]]:
        """Group the adapted layers that read one input, and so share a dropout mask."""
        groups: dict[tuple[str, int], list[AdaptedLinear]] = {}
        for name, layer in self.layers.items():
            if name not in self._stacks:
                groups.setdefault((selection.input_of(name), layer.in_features), []).append(layer)
        return list(groups.values())

    @torch.no_grad()
    def rebase(self, other: "TrainableParams", assign: Callable[[Tensor, Tensor], None]) -> None:
        """Round each adapted layer's frozen weight afresh from the plain model under another adapter."""
        self._enter_cycle(other.merges)
        for name, layer in self.layers.items():
            plain = other.layers[name].base
            if isinstance(layer.base, QuantizedLinear):
                layer.base.packed.repack(matrix_of(plain), self._quantization(name), assign)
            elif isinstance(layer.base.weight, QuantizedStack):
                layer.base.weight.repack(plain.oriented(plain.weight), self._quantization(name), assign)
            else:
                assign(layer.base.weight, self._narrowed(name, plain.weight, layer.base.weight.dtype))
            release(plain.weight)

    def _enter_cycle(self, merges: int) -> None:
        self.merges = merges
        for name, layer in self.layers.items():
            layer.enter_cycle(self._init_for(name))

    def _init_for(self, name: str) -> AdapterInit:
        generator = torch.Generator().manual_seed(derive_seed(self._spec.training.seed, "adapter", self.merges, name))
        return AdapterInit(generator, self.merges, self._spec.relora.mora_types if self._spec.relora else 2)

    def penalty(self) -> Tensor | None:
        return self._kind.penalty(list(self.layers.values()))

    def after_update(self, step: int) -> None:
        self._kind.after_update(list(self.layers.values()), step, self._total_steps)

    # Merging

    @property
    def quantized(self) -> Collection[str]:
        """The layers and the stacks of experts that training holds quantised. A router is not among them."""
        names = [name for name in self._frozen_layers if name in self._used and name not in self._routers]
        return () if self._spec.model.quantization == "none" else names

    def changes(self, name: str) -> bool:
        """Return whether training, in this ReLoRA cycle or an earlier one, changes a weight of the base model."""
        owner = name.removesuffix(".weight")
        return name in self.fully_trained or owner in self.layers or owner in self.new_rows

    @torch.no_grad()
    def merged(self, name: str, stored: Tensor, unpacked: Collection[str]) -> Tensor:
        """Return a base weight with the adapter merged in. The `fully_trained` weights are not handled here.

        The layers in `unpacked` start from the matrix that quantisation leaves. Nothing else is rounded.
        """
        owner = name.removesuffix(".weight")
        if owner in self.new_rows:
            table: Tensor = self.new_rows[owner](stored.float())
            return table
        if owner not in self.layers and owner not in unpacked:
            return stored
        plain = self._frozen_layers[owner]
        matrix = (plain.oriented(stored) if isinstance(plain, Stack) else matrix_of(plain)).float()
        if owner in unpacked:
            matrix = self._quantization(owner).round_trip(matrix, self._device)
        if owner in self.layers:
            matrix = self.layers[owner].merged(matrix)
        if isinstance(plain, Stack):
            return plain.oriented(matrix).contiguous()
        return matrix.T.contiguous() if isinstance(plain, Conv1D) else matrix

    def _quantization(self, name: str) -> Quantization:
        merged_rank = self.layers[name].spec.rank if self.merges and name in self.layers else 0
        return Quantization(self._spec.model.quantization, merged_rank)

    def _rounded(self, name: str, matrix: Tensor) -> Tensor:
        if name in self.quantized:
            return self._quantization(name).round_trip(matrix, self._device, self._dtype)
        if isinstance(self._frozen_layers[name], Conv1D):  # The draws follow the order in which it is stored.
            return self._narrowed(name, matrix.T, self._dtype).T
        return self._narrowed(name, matrix, self._dtype)

    @property
    def _holds_merges(self) -> bool:
        """Whether the adapted layers' frozen weights are a rounded copy of a master that merges have changed."""
        return bool(self.merges) and self._spec.model.quantization == "none"

    def _narrowed(self, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Cast an adapted layer's frozen weight to its compute dtype, stochastically once it holds a merge."""
        if not self._holds_merges:
            return weight.to(dtype)
        return round_stochastically(weight.to(self._device), dtype, self.weight_name(name)).cpu()
