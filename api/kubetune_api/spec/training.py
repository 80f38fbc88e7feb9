"""The optimisation: how long, how fast, and in steps of what size."""

import json
import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from kubetune_api.base import Count, Location, Rule, Section, Steps

Fraction = Annotated[float, Field(ge=0, lt=1)]


def _checked_weights(given: Any) -> Any:
    if given == "balanced":
        return given
    weights = given.values() if isinstance(given, dict) else ()
    if not weights or not all(type(weight) in (int, float) and 0 < weight < math.inf for weight in weights):
        raise ValueError("expected balanced, or a map from each label to a positive number")
    # As kubectl does, which sends the keys 7 and true as text.
    return {label if isinstance(label, str) else json.dumps(label): weight for label, weight in given.items()}


# A CRD has no type for text-or-map, so the API server keeps whatever is given, and the operator checks it.
ClassWeights = Annotated[
    Literal["balanced"] | dict[str, float],
    BeforeValidator(_checked_weights),
    WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True}),
]


class TrainingSpec(Section):
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Passes over the data. An epoch's last step may be smaller; no row is dropped or repeated. Default: 1, but under
    classify with no learningRate as many as give 200 steps, up to 20."""
    max_steps: Count | None = None
    """The number of optimizer steps. It wins over epochs."""
    batch_size: Count = 16
    """The global batch size: rows per optimizer step, over all ranks together. Under grpo it counts prompts."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate. Default: 2e-4 with an adapter, 2e-5 without; under grpo a tenth of that, and under
    classify 1e-3 with an adapter."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    min_learning_rate_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    """Where the schedule ends, as a share of the peak."""
    warmup_steps: Steps | None = None
    """Steps over which the learning rate rises from 0. Default: from warmupRatio."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.03
    """The warm-up as a share of all steps, rounded up."""
    optimizer: Literal["adamw", "adamw8bit", "sgd"] = "adamw"
    """The optimizer. adamw8bit keeps its state in 8 bits; sgd has no momentum."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's decay rates."""
    epsilon: Annotated[float, Field(gt=0)] = 1e-8
    """AdamW's epsilon."""
    weight_decay: Annotated[float, Field(ge=0)] = 0
    """Weight decay. Biases and norms have none."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1
    """The gradient is clipped to this norm. 0 turns clipping off."""
    label_smoothing: Fraction = 0
    """Label smoothing of the training loss."""
    beta: Annotated[float, Field(ge=0)] | None = None
    """How firmly dpo, npo, kto and grpo hold the model to the one that the job started from. Default: 0.1, but 2 under
    simpo and 0 under grpo."""
    preference_loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """The loss of dpo. simpo and orpo need no reference model."""
    simpo_gamma: Annotated[float, Field(ge=0)] = 0.5
    """The margin by which simpo wants the chosen reply to lead."""
    desirable_weight: Annotated[float, Field(gt=0)] = 1
    """For kto: the weight of the rows whose label is true."""
    undesirable_weight: Annotated[float, Field(gt=0)] = 1
    """For kto: the weight of the rows whose label is false."""
    divergence: Literal["forward", "reverse"] = "forward"
    """For distill: forward is KL(teacher, student), and reverse is KL(student, teacher)."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1
    """For distill: both models' logits are divided by this."""
    on_policy_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    """For distill: the share of rows whose reply the student samples."""
    retain_weight: Annotated[float, Field(ge=0)] = 1
    """The weight of the loss on retained rows, in ga and npo."""
    class_weights: ClassWeights | None = None
    """For classify: balanced, or a map from every label to its weight. Default: all weigh the same."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 42
    """The seed of every random draw."""
    continue_from: Location | None = None
    """A finished run's directory. Its weights, ReLoRA base and optimizer state start this run, which has its own data
    and schedule."""

    rules = (
        Rule(
            "simpoGamma",
            "applies only to preferenceLoss simpo",
            "self.preferenceLoss == 'simpo' || self.simpoGamma == 0.5",
            lambda t: t.preference_loss == "simpo" or t.simpo_gamma == 0.5,
        ),
        Rule(
            "warmupRatio",
            "give either warmupSteps or warmupRatio",
            "!has(self.warmupSteps) || self.warmupRatio == 0.03",
            lambda t: t.warmup_steps is None or t.warmup_ratio == 0.03,
        ),
        Rule(
            "minLearningRateRatio",
            "the constant schedule does not fall, so minLearningRateRatio does not apply",
            "self.schedule != 'constant' || self.minLearningRateRatio == 0.0",
            lambda t: t.schedule != "constant" or t.min_learning_rate_ratio == 0,
        ),
        Rule(
            "optimizer",
            "betas and epsilon do not apply to sgd",
            "self.optimizer != 'sgd' || self.betas == [0.9, 0.999] && self.epsilon == 1e-8",
            lambda t: t.optimizer != "sgd" or (t.betas, t.epsilon) == ([0.9, 0.999], 1e-8),
        ),
    )
