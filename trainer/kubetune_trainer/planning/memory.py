"""Estimates the peak memory of one device, part by part."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from kubetune_api.spec import Spec
from kubetune_trainer.model.kernels.cross_entropy import LOGITS_IN_FLOAT32, LOGITS_PER_CHUNK
from kubetune_trainer.model.weights.packing import FORMATS
from kubetune_trainer.planning.shape import ModelShape
from kubetune_trainer.runtime.hardware import Hardware

Recompute = Literal["nothing", "feed-forward", "blocks"]

RUNTIME_BYTES = {"cpu": 620 * 2**20, "cuda": 2 * 2**30}  # the imports; the CUDA context and NCCL's buffers
_PACKED_BYTES = {"none": 0} | {name: packing.bytes_per_weight for name, packing in FORMATS.items()}
OPTIMIZER_BYTES = {"adamw": 8, "adamw8bit": 2, "sgd": 0}


def frozen_bytes(spec: Spec, shape: ModelShape, itemsize: int) -> float:
    packed = _PACKED_BYTES[spec.model.quantization]
    return (shape.weights - shape.quantized - shape.fully_trained) * itemsize + shape.quantized * packed


@dataclass(frozen=True)
class Sharding:
    """What a strategy shards across ranks."""

    strategy: str
    shards: int = 1
    stage: int = 0
    """As ZeRO counts: 1 the optimizer's state, 2 also the gradients, 3 also the weights."""
    offloads: bool = False


@dataclass(frozen=True)
class Memory:
    spec: Spec
    shape: ModelShape
    hardware: Hardware
    itemsize: int
    sharding: Sharding
    recompute: Recompute
    longest_row: int = 0

    def parts(self, tokens: int) -> dict[str, int]:
        """Estimate the bytes of each part, with micro-batches of this many tokens."""
        parts = self._state() | {
            "activations": tokens * self.per_token,
            "head": self._head(),
            "gaps": self._gaps(tokens),
        }
        if self.shape.frozen and (frozen := self._frozen):
            parts[self.shape.frozen.role] = frozen._state()["weights"]
        return {name: int(size) for name, size in (parts | {"runtime": RUNTIME_BYTES[self.hardware.kind]}).items()}

    @property
    def per_token(self) -> int:
        shape, size = self.shape, self.itemsize
        norm = shape.width * (4 + size + (4 if shape.fully_trained else 0))
        tiles = shape.attention_outputs if self.hardware.kind == "cpu" else 0  # about a short row's attention weights
        attention = norm + (shape.attention_outputs + tiles + shape.width) * size
        feed_forward = norm + 2 * size * max(0, shape.feed_forward_outputs - shape.width)
        attention += shape.attention_adapters.bytes(size) + shape.eager_heads * self.longest_row * (4 + size)
        feed_forward += shape.feed_forward_adapters.bytes(size) + shape.experts.kept * size
        routes = shape.experts.at_work * size if self.hardware.kind == "cuda" else 0  # A CPU takes an expert at a time.
        whole = attention + feed_forward
        kept = {"nothing": whole, "feed-forward": attention + shape.width * size, "blocks": shape.width * size}
        own = shape.blocks * kept[self.recompute] + 2 * whole + routes  # and the block at work, with its gradients
        return own + (frozen.per_token // 2 if (frozen := self._frozen) else 0)

    @property
    def _frozen(self) -> "Memory | None":
        """The frozen model, which is sharded where the trained one's weights are. It keeps no block's activations."""
        if not (frozen := self.shape.frozen):
            return None
        dtype, is_sharded = frozen.spec.model.dtype, self.sharding.stage == 3
        itemsize = self.itemsize if dtype == "auto" else getattr(torch, dtype).itemsize
        sharding = Sharding("fsdp", self.sharding.shards, 3) if is_sharded else Sharding("ddp")
        return Memory(frozen.spec, frozen.shape, self.hardware, itemsize, sharding, "blocks", self.longest_row)

    def _state(self) -> dict[str, float]:
        shape, sharding, frozen = self.shape, self.sharding, frozen_bytes(self.spec, self.shape, self.itemsize)
        kept_whole = shape.added if sharding.strategy == "fsdp" else 0

        def share(count: int, from_stage: int) -> float:
            return kept_whole + (count - kept_whole) / (sharding.shards if sharding.stage >= from_stage else 1)

        weights = frozen / (sharding.shards if sharding.stage == 3 else 1) + 4 * share(
            shape.fully_trained + shape.added, 3
        )
        moments = OPTIMIZER_BYTES[self.spec.training.optimizer] * share(shape.trained, 1)
        master = 4 * share(shape.trained, 1) if sharding.strategy == "deepspeed" else 0
        gradients, on_host = 4 * share(shape.trained, 2), self.hardware.kind == "cpu"
        # The checkpoint's copy shrinks as it is written, while the next step's activations grow.
        checkpoint = (moments + 4 * share(shape.fully_trained + shape.added, 1)) / 2 if on_host else 0
        if sharding.offloads and not on_host:
            weights = 0 if sharding.stage == 3 else weights
            gradients = 0 if sharding.stage >= 2 else gradients
            moments = master = 0
        corrections = shape.quantized / 8 if self.spec.relora else 0  # Each rank has all of what a merge leaves.
        row_norms = 8 * shape.largest_dora  # frozen and merged, in float32
        return {
            "weights": weights + corrections + self._working_copies() + row_norms,
            "gradients": gradients + 2 * master,
            "optimizer": moments + master,
            "checkpoint": checkpoint,
        }

    def _gaps(self, tokens: int) -> float:
        """Estimate malloc's fragmentation from recomputed activations and dequantised weights."""
        recomputed = tokens * (replace(self, recompute="nothing").per_token - self.per_token)
        return min(recomputed / 4 + self.shape.quantized * self.itemsize, 2**30) if self.hardware.kind == "cpu" else 0

    def _working_copies(self) -> float:
        """Estimate the all-gathered blocks, the unpacked matrix, and the 16-bit copies of trained weights."""
        shape, sharding, size = self.shape, self.sharding, self.itemsize
        outside, on_gpu = shape.outside_blocks, self.hardware.kind == "cuda"
        kept = shape.fully_trained + shape.added - shape.experts.trained if self.recompute != "blocks" else 0
        casts = (kept + shape.experts.largest_trained * on_gpu) * size if size < 4 else 0
        unpacked = shape.largest_quantized * size * on_gpu
        if sharding.stage < 3:
            return casts + unpacked
        trained = shape.fully_trained / shape.weights
        if sharding.strategy == "fsdp":  # A gathered unit is there twice, while it is copied out of a buffer.
            plain = 2 * outside + 3 * (shape.block_weights - shape.block_quantized)
            packed = 3 * shape.block_quantized * _PACKED_BYTES[self.spec.model.quantization]
            freed = min(outside * size, self._head()) * on_gpu  # The root's buffer is gone before the head computes.
            return plain * (size + 4 * trained) + packed + unpacked - freed
        held = shape.weights if self.recompute != "blocks" else outside + 3 * shape.block_weights
        return held * (size + 4 * trained)

    def _head(self) -> int:
        """Estimate one chunk of logits with its float32 pieces, and the head's gradient: twice, and once in 16 bits."""
        shape, kind = self.shape, self.hardware.kind
        logits = self.itemsize * LOGITS_PER_CHUNK[kind] + 12 * LOGITS_IN_FLOAT32[kind] if shape.vocabulary else 0
        gradient = (10 if self.itemsize < 4 else 8) * shape.vocabulary * shape.width if shape.head_trains else 0
        return logits + gradient
