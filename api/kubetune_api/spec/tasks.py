"""The tasks, and the settings that only some of them have."""

from functools import reduce
from typing import Any, Literal

from pydantic.alias_generators import to_snake

from kubetune_api.base import Rule
from kubetune_api.spec.data import SPLITS

TaskName = Literal["sft", "pretrain", "classify", "dpo", "ga", "npo", "kto", "grpo", "distill"]

UNLEARNING = ["ga", "npo"]
IMAGE_TASKS = ["sft", "dpo", *UNLEARNING, "kto"]
_REPLYING = [*IMAGE_TASKS, "grpo", "distill"]
_GENERATING = [*_REPLYING, "pretrain"]
_SINGLE_TEXT = ["sft", "pretrain", *UNLEARNING, "kto", "grpo", "distill"]
_WITH_BETA = ["dpo", "npo", "kto", "grpo"]
_SAMPLING_IS_DEFAULT = (
    "self.sampling.temperature == 1.0 && self.sampling.topP == 1.0 && self.sampling.maxNewTokens == 512"
)

_COLUMNS = {
    "prompt": _GENERATING,
    "completion": _SINGLE_TEXT,
    "messages": _SINGLE_TEXT,
    "text": ["sft", "pretrain", *UNLEARNING, "distill", "classify"],
    "chosen": ["dpo"],
    "rejected": ["dpo"],
    "label": ["classify", "kto"],
    "forget": UNLEARNING,
    "image": IMAGE_TASKS,
}

_MARGINS = ("rewardMargin", "rewardAccuracy")
OWN_METRICS: dict[TaskName, tuple[str, ...]] = {
    "sft": ("perplexity",),
    "pretrain": ("perplexity",),
    "classify": ("accuracy", "f1"),
    "dpo": _MARGINS,
    "ga": ("forgetLoss", "retainLoss"),
    "npo": ("forgetLoss", "retainLoss"),
    "kto": (*_MARGINS, "kl"),
    "grpo": ("reward",),
    "distill": (),
}
"""What an evaluation reports beside the loss and the scorers."""
RISING_METRICS = ("accuracy", "f1", *_MARGINS, "reward")
"""Those of them of which more is better."""


def _only(field: str, tasks: list[str], default: str | None = None, reason: str = "") -> Rule:
    """Build the rule that a field keeps its default, given here in CEL, under any other task."""

    def holds(spec: Any) -> bool:
        *sections, name = map(to_snake, field.split("."))
        section = reduce(getattr, sections, spec)
        return spec.task in tasks or getattr(section, name) == type(section).model_fields[name].default

    unset = {None: f"!has(self.{field})", "[]": f"size(self.{field}) == 0"}.get(default, f"self.{field} == {default}")
    return Rule(field, f"applies only to task {', '.join(tasks)}{reason}", f"self.task in {tasks} || {unset}", holds)


def _columns_are_read(columns: str) -> str:
    return " && ".join(f"(!has({columns}.{role}) || self.task in {tasks})" for role, tasks in _COLUMNS.items())


TASK_RULES = (
    _only("model.visionEncoder", IMAGE_TASKS),
    _only(
        "adapter.dropout",
        ["sft", "pretrain", "classify", "ga", "distill"],
        "0.0",
        ": the others train with dropout off",
    ),
    _only("data.template", _GENERATING, "'auto'"),
    _only("data.chatTemplate", _GENERATING),
    _only("data.instruction", [*_REPLYING, "classify"]),
    _only("data.instructionFile", [*_REPLYING, "classify"]),
    _only("data.trainOnPrompt", ["sft", *UNLEARNING], "false"),
    _only("training.labelSmoothing", ["sft", "pretrain", "classify"], "0.0"),
    _only("training.preferenceLoss", ["dpo"], "'sigmoid'"),
    _only("training.desirableWeight", ["kto"], "1.0"),
    _only("training.undesirableWeight", ["kto"], "1.0"),
    _only("training.divergence", ["distill"], "'forward'"),
    _only("training.temperature", ["distill"], "1.0", ". Replies are drawn at sampling.temperature"),
    _only("training.onPolicyRatio", ["distill"], "0.0"),
    _only("sampling.generations", ["grpo"], "8"),
    _only("evaluation.metrics", _REPLYING, "[]"),
    _only("training.retainWeight", UNLEARNING, "1.0"),
    _only("evaluation.samples", _GENERATING, "0"),
    _only("evaluation.lengths", ["pretrain"], "[]"),
    Rule(
        "evaluation.earlyStopping",
        "under task ga it must follow a metric: the loss has no floor",
        "self.task != 'ga' || !has(self.evaluation.earlyStopping) || self.evaluation.earlyStopping.metric != 'loss'",
        lambda s: s.task != "ga" or not s.evaluation.early_stopping or s.evaluation.early_stopping.metric != "loss",
    ),
    Rule(
        "training.beta",
        f"applies only to task {', '.join(_WITH_BETA)}, and only grpo takes 0",
        "!has(self.training.beta) || self.training.beta == 0.1 || self.task == 'grpo'"
        f" || self.task in {_WITH_BETA} && self.training.beta > 0.0",
        lambda s: s.training.beta in (None, 0.1) or s.task == "grpo" or (s.task in _WITH_BETA and s.training.beta),
    ),
    Rule(
        "training.batchSize",
        "task kto needs at least 2: its baseline gives each prompt the reply of another row of the step",
        "self.task != 'kto' || self.training.batchSize > 1",
        lambda s: s.task != "kto" or s.training.batch_size > 1,
    ),
    Rule(
        "rewards",
        "task grpo needs rewards, and no other task takes them",
        "(size(self.rewards) > 0) == (self.task == 'grpo')",
        lambda s: bool(s.rewards) == (s.task == "grpo"),
    ),
    Rule(
        "teacher",
        "task distill needs a teacher, and no other task takes one",
        "has(self.teacher) == (self.task == 'distill')",
        lambda s: bool(s.teacher) == (s.task == "distill"),
    ),
    Rule(
        "sampling",
        "applies only to task grpo, and to distill with a training.onPolicyRatio",
        f"self.task == 'grpo' || self.training.onPolicyRatio > 0.0 || {_SAMPLING_IS_DEFAULT}",
        lambda s: s.task == "grpo" or s.training.on_policy_ratio or not s.sampling.model_dump(exclude_defaults=True),
    ),
    Rule(
        "data.columns",
        "the task does not read a column that is named: chosen and rejected are for dpo, "
        "label is for classify and kto, forget is for ga and npo",
        " && ".join(
            [_columns_are_read("self.data.columns")]
            + [f"self.data.{split}.all(s, !has(s.columns) || {_columns_are_read('s.columns')})" for split in SPLITS]
        ),
        lambda s: all(s.task in _COLUMNS[role] for columns in s.data.all_columns for role in columns.to_dict()),
    ),
)
