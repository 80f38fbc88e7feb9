"""The model to start from, and the adapter to train on it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from kubetune_api.base import Count, Location, Name, Rule, Section


class ModelSpec(Section):
    name: Location
    """A Hub id or a folder."""
    revision: Name = "main"
    """A branch, tag or commit on the Hub. It is pinned to a commit at the first start."""
    tokenizer: Location | None = None
    """A Hub id or a folder. Default: model.name."""
    config: dict[str, Any] = Field(default={})
    """Overrides of the model's config, such as {attention_dropout: 0.1}."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of frozen weights and of the arithmetic; trained weights and optimizer state stay in float32.
    auto is bfloat16 where the hardware does it natively."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""


class AdapterSpec(Section):
    type: Literal["lora", "none"] = "lora"
    """The kind of adapter. none trains every weight."""
    rank: Count = 16
    """The rank of the update to each layer."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """The update is scaled by alpha / rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Dropout on the adapter's input."""
    target_modules: Annotated[list[Name], Field(min_length=1, max_length=1024)] | None = None
    """The layers to adapt, by the end of their names, such as q_proj. Default: every linear layer but the head."""

    rules = (
        Rule(
            "type",
            "none trains every weight, so rank, alpha, dropout and targetModules do not apply",
            "self.type != 'none' || self.rank == 16 && self.alpha == 32.0 && self.dropout == 0.0"
            " && !has(self.targetModules)",
            lambda a: a.type != "none" or (a.rank, a.alpha, a.dropout, a.target_modules) == (16, 32, 0, None),
        ),
    )
