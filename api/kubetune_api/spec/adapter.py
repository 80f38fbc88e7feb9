"""The adapter, and ReLoRA's merges of it."""

from typing import Annotated, Literal

from pydantic import Field

from kubetune_api.base import Count, Location, Name, Rule, Section, Steps

AdapterType = Literal["lora", "dora", "adalora", "asymmetric", "mora", "none"]
Rank = Annotated[int, Field(ge=1, le=2**14)]


class AdapterSpec(Section):
    type: AdapterType | None = None
    """The kind of adapter. none trains the model's own weights. Default: lora, but none with model.fromScratch
    unless relora is set."""
    rank: Rank = 16
    """The rank of the update to each layer: for adalora the mean after pruning, for mora that of a LoRA of its size."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """The update is scaled by alpha / rank. mora has no scale."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Dropout on the adapter's input. Q, K and V share one mask, and so do gate and up."""
    target_modules: Annotated[list[Name], Field(min_length=1, max_length=1024)] | None = None
    """The layers to adapt, by the end of their names, such as q_proj. Default: fused experts and every linear
    layer, but not the head or a router."""
    mora_type: Literal[1, 2, 3, 4, 6] | None = None
    """How mora compresses and expands. Default: 6, or 1 under relora."""
    lora_plus_ratio: Annotated[float, Field(ge=1)] = 1
    """The learning rate of B, as a multiple of the job's."""
    train_embeddings: bool = False
    """Also train the input embeddings, the head and every norm."""
    from_: Annotated[Location | None, Field(alias="from")] = None
    """An adapter to continue: a folder or a Hub id. Its rank, alpha and targetModules replace the defaults."""
    adalora_initial_rank: Annotated[int, Field(ge=2, le=2**15)] | None = None
    """The rank that adalora prunes from. Default: 1.5 times rank, rounded up."""
    adalora_warmup_steps: Steps | None = None
    """Steps before adalora starts to prune. Default: a tenth of all steps."""
    adalora_final_steps: Steps | None = None
    """Steps at the end in which the ranks are fixed. Default: a fifth of all steps."""
    adalora_every: Count = 1
    """Steps between prunings."""

    rules = (
        Rule(
            "moraType",
            "moraType applies only to type mora",
            "!has(self.moraType) || has(self.type) && self.type == 'mora'",
            lambda a: a.mora_type is None or a.type == "mora",
        ),
        Rule(
            "loraPlusRatio",
            "LoRA+ needs a B matrix, which mora does not have",
            "self.loraPlusRatio == 1.0 || !has(self.type) || self.type != 'mora'",
            lambda a: a.lora_plus_ratio == 1 or a.type != "mora",
        ),
        Rule(
            "type",
            "the adalora settings apply only to type adalora",
            "has(self.type) && self.type == 'adalora' || self.adaloraEvery == 1"
            " && !has(self.adaloraInitialRank) && !has(self.adaloraWarmupSteps) && !has(self.adaloraFinalSteps)",
            lambda a: a.type == "adalora" or not any(name.startswith("adalora") for name in a.changed()),
        ),
        Rule(
            "adaloraInitialRank",
            "adaloraInitialRank must be greater than rank, or there is nothing to prune",
            "!has(self.adaloraInitialRank) || self.adaloraInitialRank > self.rank",
            lambda a: a.adalora_initial_rank is None or a.adalora_initial_rank > a.rank,
        ),
    )

    def changed(self) -> set[str]:
        """Name the fields that differ from their defaults."""
        return set(self.model_dump(exclude_defaults=True))


class ReloraSpec(Section):
    every: Count
    """Steps between merges. With adapter.type mora this is ReMoRA."""
    warmup_steps: Steps | None = None
    """Steps over which the learning rate rises from 0 after each merge. Default: a tenth of every."""
    schedule: Literal["jagged", "rewarm"] = "jagged"
    """jagged is one training.schedule with a notch at each merge; its floor is 0.1 unless minLearningRateRatio is set.
    rewarm starts the schedule again after each merge, from where it had come to."""
    reset_optimizer: Literal["adapter", "all", "none"] = "adapter"
    """Whose optimizer state a merge drops."""
    mora_types: Literal[2, 4] = 2
    """ReMoRA cycles through types 1 to 2, or 1 to 4."""

    rules = (
        Rule(
            "warmupSteps",
            "the re-warm must be shorter than every",
            "!has(self.warmupSteps) || self.warmupSteps < self.every",
            lambda r: r.warmup_steps is None or r.warmup_steps < r.every,
        ),
    )
