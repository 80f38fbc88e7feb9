"""How the hardware is used. It changes only the order of float additions, so it may change at any time."""

from typing import Annotated, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from kubetune_api.base import Count, Location, Rule, Section, field_error

# A CRD has no type for boolean-or-text, so the API server keeps whatever is given, and the operator checks it.
_UNTYPED = WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True})
SWAPPED_WEIGHTS = "ZeRO stage 3 swaps a block's weights under the compiled code. Use fsdp"


class DeepSpeedSpec(Section):
    stage: Annotated[int, Field(ge=1, le=3)] = 2
    """ZeRO's stage: 1 splits the optimizer's state, 2 also the gradients, and 3 also the weights."""
    offload: bool = False
    """Keep the optimizer's state, and at stage 3 the weights, in the host's memory."""
    config: Location | None = None
    """A DeepSpeed JSON file, in place of stage and offload. Its "auto" values are filled in."""

    rules = (
        Rule(
            "config",
            "give either config, or stage and offload",
            "!has(self.config) || self.stage == 2 && !self.offload",
            lambda d: not d.config or (d.stage == 2 and not d.offload),
        ),
    )


class RuntimeSpec(Section):
    strategy: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """The distributed strategy. With ddp each rank holds the whole model; fsdp and deepspeed shard it. auto is ddp
    where that fits, else fsdp."""
    deepspeed: DeepSpeedSpec = DeepSpeedSpec()
    """The settings of strategy deepspeed."""
    micro_batch_tokens: Count | None = None
    """Tokens per micro-batch; a longer row goes alone. Gradient accumulation follows from it and training.batchSize.
    Default: chosen to fit."""
    gradient_checkpointing: Annotated[bool | Literal["auto", "selective"], _UNTYPED] = "auto"
    """Activation checkpointing. true recomputes each block in the backward pass, and selective only its feed-forward
    part. auto recomputes as little as lets the longest row fit."""
    compile: Annotated[bool | Literal["auto"], _UNTYPED] = "auto"
    """Compile each block with torch.compile. auto does so for a long run on a GPU, where there is a C++ compiler."""
    attention: Literal["auto", "flash", "sdpa", "eager"] = "auto"
    """flash is FlashAttention on packed rows, on a GPU in 16 bits; sdpa is a call for each row; eager is the model's
    own code, on padded rows. auto is the first that works, but on a CPU it uses tiled attention for short rows."""
    kernels: Literal["auto", "liger", "stock"] = "auto"
    """liger is Liger's fused norm, RoPE, SwiGLU and loss, on a GPU. stock is the model's own code, with each adapter
    computed by itself. auto is liger where that runs, and otherwise fuses what torch's own kernels can."""
    deterministic: bool = False
    """Use deterministic GPU kernels. The CPU is always deterministic."""
    stall_timeout_seconds: Count = 600
    """The attempt ends when no rank has made progress for this long. Downloading, loading, tokenising,
    evaluating and saving are progress too."""

    rules = (
        Rule(
            "deepspeed",
            "these settings apply only to strategy deepspeed",
            "self.strategy == 'deepspeed'"
            " || self.deepspeed.stage == 2 && !self.deepspeed.offload && !has(self.deepspeed.config)",
            lambda r: r.strategy == "deepspeed" or r.deepspeed == DeepSpeedSpec(),
        ),
    )

    @model_validator(mode="after")
    def _check_compile(self) -> Self:
        """Check runtime.compile. It cannot be a `Rule`: CEL does not see a field that has no type."""
        if self.compile is True and self.deepspeed.stage == 3:
            raise field_error("compile", SWAPPED_WEIGHTS)
        return self


_DEEPSPEED = "self.runtime.strategy == 'deepspeed'"

SPLIT_WEIGHTS = Rule(
    "model.quantization",
    "ZeRO stage 3 cannot split a packed weight between processes. Use fsdp, which can, or a lower stage",
    f"self.model.quantization == 'none' || !({_DEEPSPEED} && self.runtime.deepspeed.stage == 3)",
    lambda s: s.model.quantization == "none" or s.runtime.deepspeed.stage != 3,
)
ENGINE_RULES = (
    SPLIT_WEIGHTS,
    Rule(
        "training.optimizer",
        "adamw8bit packs its state in blocks that fsdp and deepspeed would cut through. Use adamw, which they split",
        "self.training.optimizer != 'adamw8bit' || self.runtime.strategy in ['auto', 'ddp']",
        lambda s: s.training.optimizer != "adamw8bit" or s.runtime.strategy in ("auto", "ddp"),
    ),
    Rule(
        "adapter.type",
        "adalora prunes by each layer's whole gradient after the update, when deepspeed has freed it. Use fsdp",
        f"!({_DEEPSPEED} && has(self.adapter.type) && self.adapter.type == 'adalora')",
        lambda s: (s.runtime.strategy, s.adapter.type) != ("deepspeed", "adalora"),
    ),
    Rule(
        "model.dtype",
        "deepspeed scales the loss only for trained weights in float16, and these stay in float32. Use fsdp",
        f"!({_DEEPSPEED} && self.model.dtype == 'float16')",
        lambda s: (s.runtime.strategy, s.model.dtype) != ("deepspeed", "float16"),
    ),
)
