"""How a run is carried out. These sections may change at any time: the run goes on from its last checkpoint."""

from typing import Annotated, Literal

from pydantic import Field

from kubetune_api.base import Count, Rule, Section
from kubetune_api.spec.scorers import MOST_SCORERS, MetricName, Scorer

_REPO_PART = "[A-Za-z0-9_]([-A-Za-z0-9_.]*[A-Za-z0-9_])?"


class EarlyStopping(Section):
    patience: Count = 3
    """Stop after this many evaluations in a row with no improvement."""
    threshold: Annotated[float, Field(ge=0)] = 0
    """An improvement beats the best so far by more than this."""
    metric: MetricName = "loss"
    """What to follow: loss, or the name of a metric such as a scorer's, of which more is better."""


class Requirement(Section):
    metric: MetricName
    """loss, or the name of a metric: a scorer's, or one of the task's own, such as accuracy or f1."""
    at_least: float | None = None
    """The lowest value that passes."""
    at_most: float | None = None
    """The highest value that passes."""

    rules = (
        Rule(
            "atLeast",
            "give either atLeast or atMost",
            "has(self.atLeast) != has(self.atMost)",
            lambda r: (r.at_least is None) != (r.at_most is None),
        ),
    )


class EvaluationSpec(Section):
    every: Count | None = None
    """Steps between evaluations. Default: each epoch's end. The last step is always evaluated."""
    before_training: bool = False
    """Also evaluate before the first step."""
    samples: Annotated[int, Field(ge=0, le=1000)] = 0
    """At each evaluation, generate from the prompts of this many of its first rows, greedily, and log the text."""
    metrics: Annotated[list[Scorer], Field(max_length=MOST_SCORERS)] = []
    """Scorers of the replies that the model generates, greedily, at each evaluation."""
    metric_rows: Count = 256
    """How many rows of a split are generated for and scored, from the first."""
    max_new_tokens: Count | None = None
    """The most tokens that a generated reply may have. Default: 64; with metrics twice the longest expected reply, if
    that is more; where training samples every reply, sampling.maxNewTokens."""
    lengths: Annotated[list[Annotated[int, Field(ge=2, le=2**24)]], Field(max_length=32)] = []
    """For pretrain: also report the perplexity on blocks of these lengths, which may exceed data.maxLength."""
    early_stopping: EarlyStopping | None = None
    """Stop when the validation split no longer improves. The best checkpoint is kept, and is the one exported."""
    require: Annotated[list[Requirement], Field(max_length=32)] = []
    """What the exported model must reach on the test split, or else on validation. If it misses, nothing is uploaded
    and the job fails."""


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
    uri: Annotated[str, Field(max_length=900, pattern=r"^(s3|gs|az)://[a-z0-9][-a-z0-9._]+(/[^?#]*)?$")] | None = None
    """Also copy model/ and adapter/ to this s3://BUCKET/FOLDER, or its like under gs:// or az://. The AWS_, GOOGLE_ or
    AZURE_ variables give the address and the keys."""
    hub_repo: Annotated[str, Field(max_length=200, pattern=rf"^{_REPO_PART}/{_REPO_PART}$")] | None = None
    """Also push the export to this OWNER/NAME on the Hub, with HF_TOKEN."""
    hub_public: bool = False
    """hubRepo is public. A new repository is made so. Without this, a new one is private and a public one refused."""

    rules = (
        Rule(
            "merged",
            "nothing would be exported: merged and adapter are both false",
            "self.merged || self.adapter",
            lambda e: e.merged or e.adapter,
        ),
        Rule(
            "hubPublic",
            "hubPublic applies only to a hubRepo",
            "has(self.hubRepo) || !self.hubPublic",
            lambda e: e.hub_repo or not e.hub_public,
        ),
    )
