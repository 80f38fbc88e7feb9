"""Estimates how much of the host's memory the processes of one node take together."""

from dataclasses import dataclass

from kubetune_api.manifest import Manifest
from kubetune_trainer.parallel.zero_config import zero_config
from kubetune_trainer.planning.choice import RuntimeChoice
from kubetune_trainer.planning.memory import OPTIMIZER_BYTES, RUNTIME_BYTES, frozen_bytes
from kubetune_trainer.planning.shape import ModelShape
from kubetune_trainer.runtime.hardware import Hardware


@dataclass(frozen=True)
class HostUse:
    manifest: Manifest
    shape: ModelShape
    hardware: Hardware
    itemsize: int
    choice: RuntimeChoice

    def least(self, node: int) -> dict[str, int]:
        """Count what a node is sure to hold when it has copied a checkpoint. The kernel can drop none of it."""
        spec, shape, sharding = self.manifest.spec, self.shape, self.choice.sharding
        moments, exact = OPTIMIZER_BYTES[spec.training.optimizer], shape.fully_trained + shape.added

        def held(size: float, from_stage: int) -> float:
            return self.hardware.per_node * size / (sharding.shards if sharding.stage >= from_stage else 1)

        # Beside the moments, there are the gradients or DeepSpeed's own copy of the weights.
        weights = held(frozen_bytes(spec, shape, self.itemsize) + 4 * exact, 3)
        optimizer = held((moments + 4) * shape.trained, 1)
        copy = 4 * exact + (0 if spec.relora else moments * shape.trained)  # A merge may have reset the moments.
        parts = {
            "weights": weights * self._is_on_host("offload_param"),
            "optimizer": optimizer * self._is_on_host("offload_optimizer"),
            "checkpoint": copy * self.checkpoint_share(node),
        }
        return {name: int(size) for name, size in parts.items()}

    def likely(self, node: int) -> dict[str, int]:
        """Estimate the peak: on a CPU that of training, and otherwise that of a checkpoint or of the load."""
        processes = self.hardware.per_node
        if self.hardware.kind == "cpu":
            return {name: processes * size for name, size in self.choice.memory.items()}
        stored = 4 if self.manifest.spec.relora else 2  # A snapshot is in float32.
        loading = {"load": processes * 2 * stored * self.shape.largest_deferred}  # the pieces, and the whole
        peak = max(self.least(node), loading, key=lambda parts: sum(parts.values()))
        return peak | {"runtime": processes * RUNTIME_BYTES["cuda"]}

    def checkpoint_share(self, node: int) -> float:
        """Return the part of a checkpoint that a node writes. The ranks of the first replica write it all."""
        shape, sharding, processes = self.shape, self.choice.sharding, self.hardware.per_node
        share = min(processes, max(0, sharding.shards - node * processes)) / sharding.shards
        whole = shape.added / (shape.fully_trained + shape.added) if sharding.strategy == "fsdp" else 0
        return share * (1 - whole) + (whole if node == 0 else 0)

    def _is_on_host(self, offload: str) -> bool:
        if self.hardware.kind == "cpu" or self.choice.sharding.strategy != "deepspeed":
            return self.hardware.kind == "cpu"
        zero = zero_config(self.manifest)["zero_optimization"]
        applies = offload == "offload_optimizer" or zero["stage"] == 3
        return applies and (zero.get(offload) or {}).get("device") == "cpu"
