"""Counts the parameters, widths and FLOPs of a model and its adapter, on which time, memory and disk depend."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from kubetune_api.spec import Spec
from kubetune_trainer.adapters.frozen import frozen_params
from kubetune_trainer.adapters.layer import AdaptedLinear
from kubetune_trainer.adapters.lora import DoraLinear
from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.adapters.selection import input_of
from kubetune_trainer.model.forward.blocks import blocks_of, feed_forward_of, weight_count
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.weights.experts import Stack, expert_stacks
from kubetune_trainer.model.weights.linear import linear_layers, matrix_of
from kubetune_trainer.tasks import TASKS


class AdapterActivations(NamedTuple):
    """What some adapted layers keep of one token for the backward pass, in elements, beyond what LoRA keeps."""

    dropped: int
    """Each distinct input under dropout. It is kept as a mask, and as a copy with the mask applied."""
    unscaled: int
    """The outputs of DoRA's layers, before their magnitudes are applied."""

    @classmethod
    def of(cls, layers: dict[str, AdaptedLinear], has_dropout: bool) -> Self:
        dropped = {name: layer for name, layer in layers.items() if has_dropout and layer.spec.dropout}
        inputs = {input_of(name): layer.in_features for name, layer in dropped.items()}
        outputs = (layer.out_features for layer in layers.values() if isinstance(layer, DoraLinear))
        return cls(sum(inputs.values()), sum(outputs))

    def bytes(self, itemsize: int) -> int:
        return self.dropped * (1 + itemsize) + self.unscaled * itemsize


class ExpertShape(NamedTuple):
    """What fused experts add, in elements."""

    kept: int
    """What a block keeps of one token's routes for the backward pass."""
    at_work: int
    """What a GPU holds of those routes only while it computes the block."""
    trained: int
    """The trained stacks and the adapters on stacks, which are cast as they are used."""
    largest_trained: int

    @classmethod
    def of(cls, model: Any, blocks: list[nn.Module], adapter: TrainableParams) -> Self:
        stacks, last = expert_stacks(model), set(blocks[-1].modules())
        kept = at_work = 0
        for name, stack in ((name, stack) for name, stack in stacks.items() if stack.experts in last):
            routes, (_, outputs, inputs) = _routes(model, name), stack.shape
            rank = adapter.layers[name].spec.rank if name in adapter.layers else 0
            kept += routes * (rank + outputs * (stack.attribute != "down_proj"))
            at_work += routes * 2 * (inputs + outputs)
        trained = [t for name, stack in stacks.items() for t in _tensors_of(name, stack, adapter) if t.requires_grad]
        return cls(kept, at_work, _count(trained), max((tensor.numel() for tensor in trained), default=0))


class FrozenShape(NamedTuple):
    """The second model that a task reads."""

    role: str
    spec: Spec
    shape: "ModelShape"


@dataclass(frozen=True)
class ModelShape:
    weights: int
    """The base model's parameters, of which the next two are subsets."""
    quantized: int
    fully_trained: int
    added: int
    """The adapter's parameters."""
    trained: int
    blocks: int
    block_weights: int
    block_quantized: int
    outside_blocks: int
    """The weights that are in no block, such as the embeddings."""
    width: int
    attention_outputs: int
    """What a block's linear layers give for one token, outside its feed-forward part."""
    feed_forward_outputs: int
    eager_heads: int
    """A block's attention heads, if the model's own code computes and keeps their scores."""
    experts: ExpertShape
    attention_adapters: AdapterActivations
    feed_forward_adapters: AdapterActivations
    largest_dora: int
    """The weights of the largest layer whose row norms DoRA computes."""
    largest_quantized: int
    largest_deferred: int
    """The largest tensor that may have to be joined or unpacked on the host as it loads."""
    vocabulary: int
    head_trains: bool
    flops: tuple[int, int]
    """Matmul FLOPs of a forward and backward pass: for every token, and the extra for a supervised one.

    Of a block's experts, only those count that a token is routed to.
    """
    frozen: FrozenShape | None = None

    @classmethod
    def of(cls, base: ModelSource, model: Any, adapter: TrainableParams) -> Self:
        """Measure a model before its adapter is installed, and any frozen one that its task reads."""
        own = cls._of_one(base, model, adapter)
        if not (source := TASKS[base.manifest.spec.task].frozen(base)):
            return own
        other = source.on_meta_device()
        shape = cls._of_one(source, other, frozen_params(other, source, torch.device("meta"), torch.float32))
        frozen = FrozenShape("reference" if source is base else "teacher", source.manifest.spec, shape)
        # It has no backward pass, which is half of what is counted for a frozen weight.
        flops = own.flops[0] + shape.flops[0] // 2, own.flops[1] + shape.flops[1] // 2
        return replace(own, frozen=frozen, flops=flops)

    @classmethod
    def _of_one(cls, base: ModelSource, model: Any, adapter: TrainableParams) -> Self:
        blocks, config = blocks_of(base.body(model)) or [model], model.config.get_text_config()
        inner = set(feed_forward_of(blocks[-1]).modules())
        outputs = {part: len(matrix_of(part)) for part in set(linear_layers(model).values()) & {*blocks[-1].modules()}}
        stacks, spec = expert_stacks(model), base.manifest.spec
        in_stacks = {stack.weight for stack in stacks.values()}
        unfused = sum(max(w.shape[1:]) for w in blocks[-1].parameters() if w.ndim == 3 and w not in in_stacks)
        quantized = {model.get_parameter(adapter.weight_name(name)) for name in adapter.quantized}
        deferred = in_stacks | ({w for block in blocks for w in block.parameters()} if base.prequantized else set())
        is_eager = spec.runtime.attention == "eager" or any(hasattr(part, "sinks") for part in blocks[-1].modules())
        head = model.get_output_embeddings() or nn.Identity()
        tables = [head, *(module for module in model.modules() if isinstance(module, nn.Embedding))]
        multiplied = {*model.parameters(), *adapter.trained().values()} - {w for t in tables for w in t.parameters()}
        idle = sum(
            _flops(_tensors_of(name, stack, adapter)) // stack.shape[0] * (stack.shape[0] - _routes(model, name))
            for name, stack in stacks.items()
        )
        has_dropout = TASKS[base.manifest.spec.task].objective.has_dropout
        doras = [layer for layer in adapter.layers.values() if isinstance(layer, DoraLinear)]

        def adapters(in_feed_forward: bool) -> AdapterActivations:
            """Average over the blocks, of which only some may be adapted."""
            parts = {part for block in blocks for part in feed_forward_of(block).modules()}
            linear = {name: layer for name, layer in adapter.layers.items() if name not in stacks}
            own = {name: layer for name, layer in linear.items() if (layer.base in parts) == in_feed_forward}
            return AdapterActivations(*(count // len(blocks) for count in AdapterActivations.of(own, has_dropout)))

        return cls(
            weights=weight_count(model),
            quantized=_count(quantized),
            fully_trained=_count(adapter.fully_trained.values()),
            added=_count(adapter.tensors().values()) - _count(adapter.fully_trained.values()),
            trained=_count(adapter.trained().values()),
            blocks=len(blocks),
            block_weights=weight_count(blocks[-1]),
            block_quantized=_count(quantized & {*blocks[-1].parameters()}),
            outside_blocks=_count({*model.parameters()} - {w for block in blocks for w in block.parameters()}),
            width=config.hidden_size,
            attention_outputs=sum(count for part, count in outputs.items() if part not in inner),
            feed_forward_outputs=sum(count for part, count in outputs.items() if part in inner)
            + unfused * getattr(config, "num_experts_per_tok", 0),
            eager_heads=getattr(config, "num_attention_heads", 0) * is_eager,
            experts=ExpertShape.of(model, blocks, adapter),
            attention_adapters=adapters(in_feed_forward=False),
            feed_forward_adapters=adapters(in_feed_forward=True),
            largest_dora=max((layer.in_features * layer.out_features for layer in doras), default=0),
            largest_quantized=max((weight.numel() for weight in quantized), default=0),
            largest_deferred=max((weight.numel() for weight in deferred), default=0),
            vocabulary=getattr(head, "out_features", 0),
            head_trains=any(weight.requires_grad for weight in head.parameters()),
            flops=(_flops(multiplied) - idle, _flops(head.parameters())),
        )


def _routes(model: Any, stack: str) -> int:
    """Find how many of a stack's experts a token goes to. Their router says, or else the config."""
    around = model.get_submodule(stack.rsplit(".", 2)[0]).modules()
    counts = [getattr(module, "top_k", None) for module in around]
    counts += [getattr(model.config.get_text_config(), "num_experts_per_tok", None)]
    return next((count for count in counts if isinstance(count, int)), len(model.get_parameter(stack)))


def _tensors_of(name: str, stack: Stack, adapter: TrainableParams) -> list[Tensor]:
    """List a stack, with its bias and its adapter's tensors."""
    added = adapter.layers[name].own_tensors().values() if name in adapter.layers else ()
    return [stack.weight, *added, *([] if stack.bias is None else [stack.bias])]


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _flops(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in weights)
