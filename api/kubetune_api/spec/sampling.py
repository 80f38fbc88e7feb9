"""How a model draws the replies that it trains on, and the teacher that it may learn from."""

from typing import Annotated, Literal

from pydantic import Field

from kubetune_api.base import Count, Location, Name, Section


class SamplingSpec(Section):
    generations: Annotated[int, Field(ge=2, le=1024)] = 8
    """For grpo: how many replies are drawn for each prompt."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1
    """The logits are divided by this."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Draw only from the likeliest tokens whose probabilities add up to this."""
    max_new_tokens: Count = 512
    """The most tokens that a reply may have."""


class TeacherSpec(Section):
    name: Location
    """A Hub id or a folder. It must have the student's vocabulary."""
    revision: Name = "main"
    """A branch, tag or commit on the Hub. It is pinned to a commit at the first start."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of its weights and arithmetic. auto is the student's."""
    quantization: Literal["none", "nf4", "int8"] = "none"
    """Hold its linear layers, but for the head, in 4 bits or in 8."""
    trust_remote_code: bool = False
    """Run the Python code that comes with it."""
