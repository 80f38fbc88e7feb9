"""The spec of a FineTuneJob. These models are its only definition: the CRD is generated from them."""

from typing import Any, Literal

from kubetune_api.base import Rule, Section
from kubetune_api.spec.cluster import ClusterSpec
from kubetune_api.spec.data import DataSpec
from kubetune_api.spec.model import AdapterSpec, ModelSpec
from kubetune_api.spec.running import CheckpointSpec, EvaluationSpec, ExportSpec, RuntimeSpec
from kubetune_api.spec.training import TrainingSpec

DEFINING_SECTIONS = ("task", "model", "adapter", "data", "training")


class Spec(Section):
    task: Literal["sft"] = "sft"
    """What to train for. sft is supervised fine-tuning."""
    model: ModelSpec
    """The model to start from."""
    adapter: AdapterSpec = AdapterSpec()
    """What is trained."""
    data: DataSpec
    """The rows, and how they become tokens."""
    training: TrainingSpec = TrainingSpec()
    """The optimisation."""
    evaluation: EvaluationSpec = EvaluationSpec()
    """When to measure the validation loss."""
    checkpoint: CheckpointSpec = CheckpointSpec()
    """When to save, and how much to keep."""
    export: ExportSpec = ExportSpec()
    """What a finished run leaves."""
    runtime: RuntimeSpec = RuntimeSpec()
    """How the hardware is used."""
    cluster: ClusterSpec = ClusterSpec()
    """The pods and their volume."""
    suspend: bool = False
    """Checkpoint, then free the pods."""

    rules = (
        Rule(
            "export.merged",
            "nothing would be exported: adapter.type none leaves only a merged model",
            "self.export.merged || self.adapter.type != 'none'",
            lambda s: s.export.merged or s.adapter.type != "none",
        ),
        Rule(
            "evaluation",
            "there is nothing to evaluate: give data.validation or data.validationFraction",
            "size(self.data.validation) > 0 || self.data.validationFraction > 0.0"
            " || !has(self.evaluation.every) && !self.evaluation.beforeTraining",
            lambda s: s.data.has_validation or s.evaluation == EvaluationSpec(),
        ),
    )

    def dependent_defaults(self) -> dict[tuple[str, str], Any]:
        """The defaults that follow from other fields, by section and field."""
        return {
            ("model", "tokenizer"): self.model.name,
            ("training", "learningRate"): 2e-5 if self.adapter.type == "none" else 2e-4,
        }

    def resolved(self) -> dict[str, Any]:
        """The spec with every default spelled out."""
        values = self.to_dict()
        for (section, field), default in self.dependent_defaults().items():
            values[section].setdefault(field, default)
        return values

    @property
    def learning_rate(self) -> float:
        return float(self.resolved()["training"]["learningRate"])
