"""How a run is carried out. These sections may change at any time: they do not change the model."""

from typing import Annotated, Literal

from pydantic import Field

from kubetune_api.base import Count, Rule, Section


class EvaluationSpec(Section):
    every: Count | None = None
    """Steps between evaluations. Default: each epoch's end. The last step is always evaluated."""
    before_training: bool = False
    """Also evaluate before the first step."""


class CheckpointSpec(Section):
    every: Count | None = None
    """Steps between checkpoints."""
    every_minutes: Annotated[float, Field(gt=0)] = 10
    """Minutes between checkpoints. Whichever of the two comes first applies."""
    keep: Count = 2
    """How many checkpoints to keep."""


class ExportSpec(Section):
    merged: bool = True
    """Write model/, which plain transformers loads."""
    adapter: bool = True
    """Write adapter/, which peft loads, where the job trains an adapter."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of model/. auto is model.dtype where that is set, else the base model's stored type."""

    rules = (
        Rule(
            "merged",
            "nothing would be exported: merged and adapter are both false",
            "self.merged || self.adapter",
            lambda e: e.merged or e.adapter,
        ),
    )


class RuntimeSpec(Section):
    strategy: Literal["auto", "ddp"] = "auto"
    """How processes share the work. With ddp, which auto picks, each holds the whole model."""
    micro_batch_tokens: Count | None = None
    """Tokens per forward pass; a longer row goes alone. It changes memory, not the mathematics.
    Default: chosen to fit."""
    stall_timeout_seconds: Count = 600
    """The attempt ends when no process has made progress for this long. Downloading, loading, tokenising,
    evaluating and saving are progress too."""
