"""The model to start from."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from kubetune_api.base import Location, Name, ObjectName, Rule, Section, refuse_nulls

PRESETS = ("llama-250m", "llama-1b")
_UPSTREAM_REVISION = "^(main|[0-9a-f]{10}(-[0-9a-f]{10})?([.][0-9a-f]{10})?)$"
_TOKEN_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


class RopeScaling(Section):
    type: Literal["linear", "dynamic", "yarn"]
    """linear slows every frequency, yarn only the slow ones, and dynamic acts only past the trained length."""
    factor: Annotated[float, Field(gt=1, le=1024)]
    """The new length, as a multiple of the trained one."""


class ModelSpec(Section):
    given_name: Location | None = Field(default=None, alias="name")
    """A Hub id or a folder. With fromScratch also a config file, llama-250m or llama-1b."""
    from_job: ObjectName | None = None
    """In place of name: the model that the FineTuneJob of this name exports, in the same namespace, or under
    runs/NAME/ on one machine. When that job has a new model, this one starts a new run."""
    revision: Name = "main"
    """A branch, tag or commit on the Hub. It is pinned to a commit at the first start. With fromJob, the RUN_ID or
    RUN_ID.DIGEST of that job to stay on."""
    tokenizer: Location | None = None
    """A Hub id or a folder. Default: model.name."""
    vision_encoder: Location | None = None
    """An image encoder, as a Hub id or a folder. It is joined to the language model model.name by a new projector."""
    image_processor: dict[str, Any] = Field(default={})
    """Overrides of a vision-language model's image settings, such as {do_image_splitting: false}."""
    from_scratch: bool = False
    """Start from random weights, with the tokenizer's vocabulary."""
    config: dict[str, Any] = Field(default={})
    """Overrides of the model's config, such as {attention_dropout: 0.1}."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of frozen weights and of the arithmetic; trained weights and optimizer state stay in float32.
    auto is bfloat16 where the hardware does it natively, and float16 on a T4 or V100 unless the model overflows it.
    float16 scales the loss."""
    quantization: Literal["none", "nf4", "int8"] = "none"
    """Hold the frozen linear layers and experts, but for the head and routers, in 4 bits (double quantised) or in 8."""
    positions: Literal["rope", "alibi", "bipe-rope", "bipe-alibi"] | None = None
    """How positions are encoded. Default: as the model has them. A change needs fromScratch and a Llama config."""
    rope_scaling: RopeScaling | None = None
    """Stretch the model's RoPE over longer inputs."""
    special_tokens: Annotated[dict[str, Name], Field(max_length=16)] = {}
    """Tokens by role, such as {pad_token: "<pad>"}. The embedding rows of new ones are trained and exported."""
    extra_tokens: Annotated[list[Name], Field(max_length=4096)] = []
    """Ordinary tokens to add. Their embedding rows are trained and exported."""
    weights: Location | None = None
    """A safetensors file, or a folder of them, to load over the model. A key that matches nothing is an error."""
    train: Annotated[list[Name], Field(max_length=256)] = []
    """Parts of parameter names to train in full. With no adapter, these alone train."""
    freeze: Annotated[list[Name], Field(max_length=256)] = []
    """Parts of parameter names not to train, the adapter's included. It wins over train."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    _refuse_nulls = field_validator("config", "image_processor")(refuse_nulls)

    @property
    def name(self) -> str:
        """The name under which the model is located and fingerprinted. Under fromJob it is the same on any machine."""
        return self.given_name or f"{self.from_job}/{self.revision}/model"

    rules = (
        Rule(
            "name",
            "give either name or fromJob",
            "has(self.name) != has(self.fromJob)",
            lambda m: bool(m.given_name) != bool(m.from_job),
        ),
        Rule(
            "revision",
            "with fromJob, revision is a whole RUN_ID or RUN_ID.DIGEST of that job",
            f"!has(self.fromJob) || self.revision.matches('{_UPSTREAM_REVISION}')",
            lambda m: not m.from_job or re.fullmatch(_UPSTREAM_REVISION, m.revision),
        ),
        Rule(
            "specialTokens",
            f"the roles are {', '.join(_TOKEN_ROLES)}",
            f"self.specialTokens.all(role, role in {list(_TOKEN_ROLES)})",
            lambda m: all(role in _TOKEN_ROLES for role in m.special_tokens),
        ),
        Rule(
            "name",
            "llama-250m and llama-1b are configs alone: they need fromScratch and a tokenizer",
            f"!has(self.name) || !(self.name in {list(PRESETS)}) || self.fromScratch && has(self.tokenizer)",
            lambda m: m.name not in PRESETS or (m.from_scratch and m.tokenizer),
        ),
        Rule(
            "ropeScaling",
            "alibi and bipe-alibi positions have no RoPE to scale",
            "!has(self.ropeScaling) || !has(self.positions) || self.positions in ['rope', 'bipe-rope']",
            lambda m: not m.rope_scaling or m.positions in (None, "rope", "bipe-rope"),
        ),
    )
