"""What a trainer writes down and reports. The operator reads `Report` and `Result`."""

import json
from collections.abc import Iterable
from typing import Any, Final, Literal, Self

from pydantic import AwareDatetime, FiniteFloat
from pydantic.alias_generators import to_camel

from kubetune_api.base import Record
from kubetune_api.errors import ExitCode

FORMAT_VERSION: Final = 1
TRAINER_PORT: Final = 9400
REPORT_PATH: Final = "/progress"


class Progress(Record):
    step: int = 0
    """Optimizer steps done."""
    total_steps: int | None = None
    """Optimizer steps in the whole run."""
    loss: FiniteFloat | None = None
    """The training loss of the last step."""
    eval_loss: FiniteFloat | None = None
    """The last validation loss. Once training has ended, that of the exported step."""
    tokens_per_second: FiniteFloat | None = None
    """Recent speed, over all ranks."""
    eta_seconds: int | None = None
    """The time that the remaining steps will take at that speed."""


class Saved(Record):
    step: int
    """The step after which it was saved."""
    path: str
    """Its folder, as the trainer sees it."""


class Report(Record):
    """How far a run has come. Rank 0 serves it at `REPORT_PATH`."""

    run_id: str | None = None
    progress: Progress | None = None
    checkpoint: Saved | None = None
    snapshot: Saved | None = None
    evaluations: dict[str, dict[str, float]] | None = None
    """By split, the numbers of its last evaluation. Once training has ended, those of the exported step."""
    best_step: int | None = None
    """Under early stopping, the step whose model is exported."""
    resumed_step: int | None = None
    """The step after which this attempt began: 0 on a fresh run, and the last step on a finished one."""

    def with_nothing_trained(self) -> Self:
        """Return a finished run's report as a later attempt gives it."""
        return self.model_copy(update={"resumed_step": self.progress.step if self.progress else 0})

    def of_step(self, step: int, metrics: "Iterable[StepRecord | EvaluationRecord]") -> Self:
        """Return the report with the evaluations of the exported step, which under early stopping are not the last."""
        own = {
            line.split: line.metric_values
            for line in metrics
            if isinstance(line, EvaluationRecord) and line.step == step
        }
        if not self.progress or "validation" not in own:
            return self
        progress = self.progress.model_copy(update={"eval_loss": own["validation"]["loss"]})
        return self.model_copy(update={"progress": progress, "evaluations": own})


Outcome = Literal["Succeeded", "Failed", "Interrupted"]


class Result(Report):
    """How an attempt ended: result.json, and a pod's termination message."""

    outcome: Outcome
    reason: str
    message: str
    exit_code: ExitCode
    steps: int = 0
    loss: FiniteFloat | None = None
    eval_loss: FiniteFloat | None = None
    exports: dict[str, str] = {}
    """The finished export's folders by name (model, adapter), even if an upload failed. Only node 0 reports them."""
    model_digest: str | None = None
    """A hash of the files of model/, but for its card. Only a termination message has it."""


class Origin(Record):
    """The checkpoint of another run that training.continueFrom starts from."""

    run_id: str
    step: int
    digest: str
    """A hash of its weights and optimizer state."""
    snapshot: int | None = None
    """The step of the snapshot that it stands on. This run has a copy of that as its snapshot 0."""
    merges: int = 0
    """The ReLoRA merges that this snapshot holds."""
    labels: list[str] | None = None
    """A classifier's labels, in the order of their ids."""


class Inputs(Record):
    """What a run stands on, pinned so that every attempt trains on the same thing."""

    model_commit: str | None = None
    """The commit of a model from the Hub."""
    tokenizer_commit: str | None = None
    """The commit of a tokenizer from the Hub."""
    adapter_commit: str | None = None
    """The commit of an adapter from the Hub."""
    vision_encoder_commit: str | None = None
    """The commit of an image encoder from the Hub."""
    teacher_commit: str | None = None
    """The commit of a teacher from the Hub."""
    dataset_commits: dict[str, str] = {}
    """The commit of each Hub dataset, by `id@revision`."""
    fingerprints: dict[str, str] = {}
    """A hash of each local file or folder, by its path from the manifest."""
    labels: dict[str, int] | None = None
    """A classifier's labels in the order of their ids, each with its number of training rows."""
    untrained_tokens: list[int] = []
    """The markers in the rows whose embeddings the base never trained. Their rows train, as those of new tokens do."""
    reaches_experts: bool = True
    """Whether fused experts are adapted, quantised and balanced."""
    origin: Origin | None = None


class HashedFile(Record):
    sha256: str
    stamp: tuple[int, int, int]
    """Its size, mtime and ctime when it was read. While they stay, it is not read again."""


class Finished(Record):
    """How a run's training ended."""

    step: int
    """The step to export."""
    selection: dict[str, Any]
    """The settings that chose that step."""
    scorers: dict[str, str] = {}
    """Those of that step's evaluations, as in `EvaluationRecord`."""
    report: Report
    unlisted_dtype: str | None = None
    """The export.dtype of an export that release 0.1.0 made of this step, which has no export.json to say so."""


class RunRecord(Inputs):
    """run.json. It is written before an attempt's first step, and again when training has ended."""

    format_version: int = FORMAT_VERSION
    run_id: str
    dtype: Literal["float32", "bfloat16", "float16"]
    """What model.dtype came to on the hardware of the first start."""
    versions: dict[str, str]
    reaches_experts: bool = False
    """Release 0.1.0 left them alone, and did not write this."""
    changed_defaults: list[str] | None = None
    """The fields of `training` that took another default than the run id stands for. Release 0.1.0 wrote none."""
    model_files: dict[str, HashedFile] = {}
    """Each file of a local model, by its path from the manifest."""
    finished: Finished | None = None


class ExportRecord(Record):
    """export.json in model/ and adapter/: the files that kubetune wrote there, each with its SHA-256."""

    format_version: int = FORMAT_VERSION
    run_id: str | None = None
    step: int = 0
    dtype: str | None = None
    """The export.dtype under which model/ was written."""
    scorers: dict[str, str] | None = None
    """Those behind the figures on model/'s card, as in `EvaluationRecord`."""
    files: dict[str, str] = {}
    """Empty where the export was removed, and the folder holds only the user's files."""


class CheckpointMetadata(Record):
    """checkpoint.json and snapshot.json: the files of one folder, each with its SHA-256."""

    format_version: int = FORMAT_VERSION
    run_id: str
    step: int
    snapshot: int | None = None
    """The step of the snapshot that a checkpoint stands on."""
    best: int | None = None
    """The step of the checkpoint that early stopping would export, which is therefore kept."""
    files: dict[str, str]


class Sample(Record):
    prompt: str
    generated: str
    expected: str
    where: str | None = None
    """The row's file and line."""
    scores: dict[str, float] | None = None
    """What each scorer gave it, by name."""


class Measurement(Record):
    """A line of metrics.jsonl. Each task fills in its own metrics."""

    step: int
    loss: float
    perplexity: float | None = None
    accuracy: float | None = None
    f1: float | None = None
    """The mean over the labels that occur in the split or among the predictions."""
    reward_margin: float | None = None
    reward_accuracy: float | None = None
    forget_loss: float | None = None
    retain_loss: float | None = None
    reward: float | None = None
    reward_std: float | None = None
    """The standard deviation of the rewards within a group, as a mean over the groups."""
    completion_tokens: float | None = None
    """The mean length of the generated replies."""
    truncated_ratio: float | None = None
    """The share of them that the length limit cut off."""
    kl: float | None = None
    """The estimated KL divergence from the starting model."""
    metrics: dict[str, float] | None = None
    """The mean of each scorer, by its name."""
    samples: list[Sample] | None = None

    @property
    def task_metrics(self) -> dict[str, float]:
        return {name: value for name in _TASK_METRICS if (value := getattr(self, name)) is not None}

    @property
    def metric_values(self) -> dict[str, float]:
        """The loss and the scorers too, and by their names on the wire."""
        own = {to_camel(name): value for name, value in self.task_metrics.items()}
        return {"loss": self.loss} | own | (self.metrics or {})


_TASK_METRICS = [name for name, field in Measurement.model_fields.items() if field.annotation == float | None]
BUILT_IN_METRICS = ("loss", *map(to_camel, _TASK_METRICS))


class StepRecord(Measurement):
    learning_rate: float
    grad_norm: float
    tokens: int
    supervised_tokens: int
    seconds: float


class LabelMetrics(Record):
    precision: float
    recall: float
    f1: float
    rows: int


class EvaluationRecord(Measurement):
    split: Literal["validation", "test"]
    rows: int
    supervised_tokens: int
    perplexity_by_length: dict[str, float] | None = None
    labels: dict[str, LabelMetrics] | None = None
    confusion: dict[str, dict[str, int]] | None = None
    """Rows by true label, then by predicted label. Zeros are left out."""
    scorers: dict[str, str] | None = None
    """By name, a hash of each scorer's settings and file. Figures are comparable only under the same hash."""
    worst: list[Sample] | None = None
    """The rows that the scorers liked least."""
    best: bool | None = None
    """Under early stopping, whether no evaluation before it was as good."""


class Start(Record):
    """A line of starts.jsonl: an attempt that had steps to take."""

    time: AwareDatetime
    step: int
    """The step after which it went on."""
    reached: int
    """The last step that the attempt before it had taken. Those since `step` were taken again."""
    processes: int


def parse_metrics(text: str) -> list[StepRecord | EvaluationRecord]:
    """Parse the lines of metrics.jsonl, except a last one that is still being written."""
    lines = map(json.loads, text.split("\n")[:-1])
    return [(EvaluationRecord if "split" in values else StepRecord).model_validate(values) for values in lines]


class AdapterRecord(Record):
    """kubetune.json in adapter/: what peft's config has no place for."""

    format_version: int = FORMAT_VERSION
    type: str
    run_id: str
    snapshot: int | None = None
    """The step of the run's snapshot that the adapter stands on."""
    quantization: str = "none"
    quantized_experts: bool = False
    """Whether that covered fused experts, which release 0.1.0 left as they were."""
    merges: int = 0
    labels: list[str] | None = None
    """A classifier's labels, in the order of their ids."""
    model_type: str | None = None
    """That of its base's language model."""
