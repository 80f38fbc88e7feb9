"""The spec of a FineTuneJob. These models are its only definition: the CRD is generated from them."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from kubetune_api.base import Section, field_error, leaves
from kubetune_api.spec.adapter import AdapterSpec, AdapterType, ReloraSpec
from kubetune_api.spec.cluster import ClusterSpec
from kubetune_api.spec.combinations import COMBINATIONS
from kubetune_api.spec.data import DataSpec
from kubetune_api.spec.model import ModelSpec
from kubetune_api.spec.running import CheckpointSpec, EvaluationSpec, ExportSpec
from kubetune_api.spec.runtime import ENGINE_RULES, RuntimeSpec
from kubetune_api.spec.sampling import SamplingSpec, TeacherSpec
from kubetune_api.spec.scorers import MOST_SCORERS, Reward, Scorer, repeated_name
from kubetune_api.spec.tasks import OWN_METRICS, RISING_METRICS, TASK_RULES, TaskName
from kubetune_api.spec.tracking import TrackingSpec
from kubetune_api.spec.training import TrainingSpec

DEFINING_SECTIONS = ("task", "model", "adapter", "relora", "data", "training", "rewards", "sampling", "teacher")

CLASSIFIER_STEPS = 200
_CLASSIFIER_RATE = 1e-3
_SECRET_IN_URL = re.compile(r"[a-z][a-z0-9+]*://([^/]*@|.*\?[\w-]+=)", re.IGNORECASE)


class Spec(Section):
    task: TaskName = "sft"
    """What to train for: supervised fine-tuning, pretraining, classification, preferences in pairs (dpo) or single
    (kto), unlearning (ga, npo), reinforcement learning on rewards (grpo), or distillation from a teacher."""
    model: ModelSpec
    """The model to start from."""
    adapter: AdapterSpec = AdapterSpec()
    """What is trained."""
    relora: ReloraSpec | None = None
    """Merge the adapter into the base at intervals, and start it again."""
    data: DataSpec
    """The rows, and how they become tokens."""
    training: TrainingSpec = TrainingSpec()
    """The optimisation."""
    rewards: Annotated[list[Reward], Field(max_length=MOST_SCORERS)] = []
    """For grpo: the scorers whose weighted sum is a reply's reward."""
    sampling: SamplingSpec = SamplingSpec()
    """For grpo and distill: how the replies to train on are drawn."""
    teacher: TeacherSpec | None = None
    """For distill: the model to learn from."""
    evaluation: EvaluationSpec = EvaluationSpec()
    """When to evaluate, and what to report."""
    checkpoint: CheckpointSpec = CheckpointSpec()
    """When to save, and how much to keep."""
    export: ExportSpec = ExportSpec()
    """What a finished run leaves."""
    runtime: RuntimeSpec = RuntimeSpec()
    """How the hardware is used."""
    tracking: TrackingSpec = TrackingSpec()
    """Experiment trackers."""
    cluster: ClusterSpec = ClusterSpec()
    """The pods and their volume."""
    suspend: bool = False
    """Checkpoint, then free the pods."""

    rules = (*COMBINATIONS, *TASK_RULES, *ENGINE_RULES)

    @model_validator(mode="after")
    def _check_class_weights(self) -> Self:
        """Check training.classWeights. It cannot be a `Rule`: CEL does not see a field that has no type."""
        if self.training.class_weights and self.task != "classify":
            raise field_error("training.classWeights", "applies only to task classify")
        return self

    @model_validator(mode="after")
    def _check_template_variables(self) -> Self:
        """Check data.chatTemplateKwargs, which CEL does not see either."""
        if self.data.chat_template_kwargs and (self.task == "classify" or self.data.template not in ("auto", "chat")):
            raise field_error("data.chatTemplateKwargs", "applies only to a chat template: data.template auto or chat")
        return self

    @model_validator(mode="after")
    def _refuse_credentials(self) -> Self:
        """Refuse credentials in any path or name, since those are copied to the log and to the run's files."""
        inputs = self.model_dump(include={"model", "adapter", "data", "runtime", "teacher"}, exclude_defaults=True)
        for field, value in leaves(inputs):
            if field != "data.instruction" and isinstance(value, str) and _SECRET_IN_URL.match(value):
                raise field_error(field, "a URL may hold no credentials and no query. Give keys in the environment")
        return self

    @model_validator(mode="after")
    def _check_metric_names(self) -> Self:
        """Check the names that refer to scorers. In CEL this would cost more than the API server allows."""
        for field, scorers in (("rewards", self.rewards), ("evaluation.metrics", self.scorers)):
            if name := repeated_name(scorers):
                raise field_error(field, f"two scorers are named {name}. Give one another name")
        own, scored = OWN_METRICS[self.task], [scorer.metric for scorer in self.scorers]
        named = {f"require[{at}]": (each.metric, own) for at, each in enumerate(self.evaluation.require)}
        if stopping := self.evaluation.early_stopping:
            named["earlyStopping"] = stopping.metric, tuple(name for name in own if name in RISING_METRICS)
        for field, (name, others) in named.items():
            if name not in (known := ["loss", *others, *scored]):
                raise field_error(f"evaluation.{field}.metric", f"expected one of this job's: {', '.join(known)}")
        return self

    @property
    def scorers(self) -> list[Scorer]:
        """All that an evaluation scores with."""
        return [*self.rewards, *self.evaluation.metrics]

    @property
    def adapter_type(self) -> AdapterType:
        return self.adapter.type or self._default_adapter_type

    @property
    def _default_adapter_type(self) -> AdapterType:
        return "none" if self.model.from_scratch and not self.relora else "lora"

    def dependent_defaults(self) -> dict[tuple[str, str], Any]:
        """Return the defaults that follow from other fields, by section and field. The run id leaves these values out.

        So none of them may ever change. `changed_defaults` names those in whose place a run now takes another.
        """
        defaults: dict[tuple[str, str], Any] = {
            ("model", "tokenizer"): self.model.name,
            ("adapter", "type"): self._default_adapter_type,
            ("training", "epochs"): 1.0,
            ("training", "learningRate"): 2e-5 if self.adapter_type == "none" else 2e-4,
        }
        defaults["training", "beta"] = 2 if self.training.preference_loss == "simpo" else 0.1
        if self.task == "grpo":
            defaults["training", "beta"] = 0
            defaults["training", "learningRate"] = 2e-6 if self.adapter_type == "none" else 2e-5
        if self.adapter_type == "mora":
            defaults["adapter", "moraType"] = 1 if self.relora else 6
        if self.adapter_type == "adalora":
            defaults["adapter", "adaloraInitialRank"] = math.ceil(1.5 * self.adapter.rank)
        if self.relora:
            defaults["relora", "warmupSteps"] = self.relora.every // 10
        return defaults

    @property
    def changed_defaults(self) -> list[str]:
        """The fields of `training` whose default is not the released one, which is too little for a classifier's head.

        A job that gives its rate has chosen it for a length, and so keeps both.
        """
        training = self.training
        if self.task != "classify" or training.learning_rate is not None:
            return []
        is_changed = {
            "epochs": not (training.epochs or training.max_steps),
            "learningRate": self.adapter_type != "none",
        }
        return [field for field in is_changed if is_changed[field]]

    @property
    def least_steps(self) -> int:
        """The steps for which small data is repeated where training.epochs is not given."""
        return CLASSIFIER_STEPS if "epochs" in self.changed_defaults else 0

    def with_released_defaults(self) -> Self:
        """Return the spec that trains as this one did under release 0.1.0. It has the same run id."""
        defaults, training = self.dependent_defaults(), self.training
        given = {
            "epochs": training.epochs or defaults["training", "epochs"],
            "learning_rate": training.learning_rate or defaults["training", "learningRate"],
        }
        return self.model_copy(update={"training": training.model_copy(update=given)})

    def resolved(self) -> dict[str, Any]:
        """Return the spec with every default spelled out, but for those that would then define another run."""
        values = self.to_dict()
        left_out = {("training", field) for field in ("learningRate", *self.changed_defaults) if self.changed_defaults}
        for (section, field), default in self.dependent_defaults().items():
            if (section, field) not in left_out:
                values[section].setdefault(field, default)
        return values

    def value(self, section: str, field: str) -> Any:
        """Return a field whose default follows from other fields. One that follows from the data is None."""
        if section == "training" and field in self.changed_defaults:
            return _CLASSIFIER_RATE if field == "learningRate" else None
        return self.to_dict()[section].get(field, self.dependent_defaults().get((section, field)))
