"""Resolves each `auto` of the runtime section to the fastest setting that fits."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from kubetune_api.manifest import Manifest
from kubetune_api.spec import Spec
from kubetune_api.spec.runtime import ENGINE_RULES, DeepSpeedSpec
from kubetune_trainer.parallel.zero_config import zero_config
from kubetune_trainer.planning.memory import Memory, Recompute, Sharding
from kubetune_trainer.planning.shape import ModelShape
from kubetune_trainer.runtime.hardware import Hardware

_USABLE = 0.85  # The allocator's gaps, and this estimate's error, take the rest.
_MOST_TOKENS = {"cpu": 768, "cuda": 16384}  # Larger micro-batches take more memory, and are barely faster.
_MOST_TOKENS_WITH_EXPERTS = _MOST_TOKENS | {"cpu": 2048}  # Each expert's matmul gets only a part of them.
# A pass launches as many kernels, and reads or gathers as many weights, however few its tokens are. On a GPU that is
# taken to cost more than recomputing below the first of these sizes, and more than sharding below the second.
_TOKENS_BEFORE_RECOMPUTING, _TOKENS_BEFORE_SHARDING = 4096, 2048
# For each GPU: about an hour of an H100. Compiling takes minutes, and gains little over the fused kernels.
_FLOPS_THAT_REPAY_COMPILING = 1.2e18
_RECOMPUTE: dict[bool | str, list[Recompute]] = {
    "auto": ["nothing", "feed-forward", "blocks"],
    "selective": ["feed-forward"],
    True: ["blocks"],
    False: ["nothing"],
}


@dataclass(frozen=True)
class WorkEstimate:
    steps: int
    longest_row: int
    tokens_per_step: int

    def share(self, hardware: Hardware) -> int:
        """Return the tokens of a step that one rank gets."""
        return self.tokens_per_step // hardware.processes


@dataclass(frozen=True)
class RuntimeChoice:
    sharding: Sharding
    recompute: Recompute
    micro_batch_tokens: int
    compiles: bool
    memory: dict[str, int]
    fits: bool
    advice: str
    """What to change if it does not fit."""
    reason: str

    def __str__(self) -> str:
        sharding = self.sharding
        stage = f" stage {sharding.stage}" if sharding.strategy == "deepspeed" else ""
        over = f" over {sharding.shards}" if sharding.shards > 1 else ""
        return (
            f"{sharding.strategy}{stage}{over}{self.reason}; micro-batches of {self.micro_batch_tokens:,} tokens; "
            f"activation checkpointing of {self.recompute}{'; compiled' if self.compiles else ''}"
        )


def choose(
    manifest: Manifest, shape: ModelShape, hardware: Hardware, itemsize: int, work: WorkEstimate
) -> RuntimeChoice:
    """Choose the strategy, activation checkpointing and micro-batch size. If nothing fits, take the leanest."""
    runtime, room = manifest.spec.runtime, _USABLE * hardware.memory
    least = max(work.longest_row, min(runtime.micro_batch_tokens or 0, work.tokens_per_step))
    options = [
        Memory(manifest.spec, shape, hardware, itemsize, sharding, recompute, work.longest_row)
        for sharding in _shardings(manifest, hardware)
        for recompute in _RECOMPUTE[runtime.gradient_checkpointing]
    ]

    def need(option: Memory) -> int:
        return sum(option.parts(least).values())

    def holding(tokens: int, candidates: list[Memory]) -> list[Memory]:
        """Keep the options with room for passes of this size, if a step has that many and the job sets no size."""
        is_open = hardware.kind == "cuda" and not runtime.micro_batch_tokens
        tokens = max(least, min(tokens, work.share(hardware))) if is_open else least
        return [option for option in candidates if sum(option.parts(tokens).values()) <= room]

    sharding = (holding(_TOKENS_BEFORE_SHARDING, options) or holding(0, options) or options[-1:])[0].sharding
    sharded = [option for option in options if option.sharding == sharding]
    memory = (holding(_TOKENS_BEFORE_RECOMPUTING, sharded) or sharded[-1:])[0]
    spare = int(room - need(memory)) // memory.per_token
    most = (_MOST_TOKENS_WITH_EXPERTS if shape.experts.kept else _MOST_TOKENS)[hardware.kind]
    tokens = runtime.micro_batch_tokens or min(least + max(0, spare), most)
    largest = max(work.longest_row, min(tokens, work.share(hardware) + work.longest_row))

    whole = min(need(option) for option in options if option.sharding == options[0].sharding)
    reason = f", since {gib(need(memory))} of each device's {gib(hardware.memory)} hold the whole model"
    if memory.sharding != options[0].sharding or spare < 0:
        reason = f", since the whole model would need {gib(whole)} of each device's {gib(hardware.memory)}"
    if memory.sharding != options[0].sharding and whole <= room:
        reason = ", since the whole model would leave room only for small micro-batches"
    flops = work.steps * work.tokens_per_step * sum(shape.flops) / hardware.processes
    repays = (
        hardware.kind == "cuda" and flops >= _FLOPS_THAT_REPAY_COMPILING and memory.sharding.strategy != "deepspeed"
    )
    # Compiled kernels are tuned to the first lengths that they see, and a resumed run starts with others.
    may_compile = bool(shutil.which("g++")) and not runtime.deterministic
    return RuntimeChoice(
        sharding=memory.sharding,
        recompute=memory.recompute,
        micro_batch_tokens=tokens,
        compiles=repays and may_compile if runtime.compile == "auto" else runtime.compile,
        memory=memory.parts(largest),
        fits=spare >= 0,
        advice=_advice(memory, least),
        reason=reason if runtime.strategy == "auto" and hardware.processes > 1 else "",
    )


def _advice(chosen: Memory, tokens: int) -> str:
    """Name the changes that would save memory, of those that the job allows and does not have yet."""
    spec, shape, parts = chosen.spec, chosen.shape, chosen.parts(tokens)
    is_sharded, has_adapter = chosen.sharding.stage == 3, spec.adapter_type != "none"
    could_shard = all(rule.holds(_under_fsdp(spec)) for rule in ENGINE_RULES)
    is_chosen = spec.runtime.strategy == "auto"
    may_quantize = bool(has_adapter or spec.model.train) and not (is_sharded and chosen.sharding.strategy != "fsdp")
    trained = parts["gradients"] + parts["optimizer"]
    helps = {
        "more or larger devices" if is_sharded or (is_chosen and could_shard) else "larger devices": True,
        "runtime.strategy: fsdp": could_shard and not (is_sharded or is_chosen) and chosen.hardware.processes > 1,
        "runtime.gradientCheckpointing: true": chosen.recompute != "blocks",
        "a lower runtime.microBatchTokens": tokens > chosen.longest_row,
        "a lower data.maxLength": tokens == chosen.longest_row,
        "an adapter": not has_adapter and not spec.model.from_scratch,
        "a lower adapter.rank": shape.added > shape.fully_trained and trained > sum(parts.values()) / 10,
        "teacher.quantization: nf4": spec.teacher is not None and spec.teacher.quantization != "nf4",
        "model.quantization: nf4": may_quantize and spec.model.quantization != "nf4",
    }
    *others, last = (change for change, applies in helps.items() if applies)
    return f"That may not fit: use {', '.join(others)}{',' * (len(others) > 1)} or {last}"


def _under_fsdp(spec: Spec) -> Spec:
    runtime = spec.runtime.model_copy(update={"strategy": "fsdp", "deepspeed": DeepSpeedSpec()})
    return spec.model_copy(update={"runtime": runtime})


def _shardings(manifest: Manifest, hardware: Hardware) -> Iterator[Sharding]:
    """Yield the shardings that the job allows, from the least communication to the most."""
    spec, strategy = manifest.spec, manifest.spec.runtime.strategy
    if strategy == "deepspeed":
        zero = zero_config(manifest)["zero_optimization"]
        offloads = zero.get("offload_optimizer", {}).get("device", "none") != "none"
        yield Sharding(strategy, hardware.processes, zero["stage"], offloads)
    if strategy in ("auto", "ddp"):
        yield Sharding("ddp")
    can_split = hardware.processes > 1 and all(rule.holds(_under_fsdp(spec)) for rule in ENGINE_RULES)
    if strategy == "fsdp" or (strategy == "auto" and can_split):
        if 1 < hardware.per_node < hardware.processes:
            yield Sharding("fsdp", hardware.per_node, 3)
        yield Sharding("fsdp", hardware.processes, 3)


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def itemised(parts: dict[str, int]) -> str:
    items = ", ".join(f"{name} {gib(size)}" for name, size in parts.items() if size)
    return f"{gib(sum(parts.values()))} ({items})"
