"""What a trainer writes down and reports. The operator reads `Report` and `Result`."""

from typing import Final, Literal

from pydantic import FiniteFloat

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
    """The last validation loss."""
    tokens_per_second: FiniteFloat | None = None
    """Recent speed, over all processes."""
    eta_seconds: int | None = None
    """The time that the remaining steps will take at that speed."""


class Saved(Record):
    step: int
    """The step after which it was saved."""
    path: str
    """Its folder, as the trainer sees it."""


class Report(Record):
    """How far a run has come. The first process serves it at `REPORT_PATH`."""

    run_id: str | None = None
    progress: Progress | None = None
    checkpoint: Saved | None = None
    snapshot: Saved | None = None


class Result(Report):
    """How an attempt ended: result.json, and a pod's termination message."""

    outcome: Literal["Succeeded", "Failed", "Interrupted"]
    reason: str
    message: str
    exit_code: ExitCode
    steps: int = 0
    loss: FiniteFloat | None = None
    eval_loss: FiniteFloat | None = None
    exports: dict[str, str] = {}
    """The folders of the finished export by name (model, adapter). Only the first node reports them."""


class Inputs(Record):
    """What a run stands on, pinned so that every attempt trains on the same thing."""

    model_commit: str | None = None
    """The commit of a model from the Hub."""
    tokenizer_commit: str | None = None
    """The commit of a tokenizer from the Hub."""
    adapter_commit: str | None = None
    """The commit of an adapter from the Hub."""
    dataset_commits: dict[str, str] = {}
    """The commit of each Hub dataset, by `id@revision`."""
    fingerprints: dict[str, str] = {}
    """A hash of each local file or folder, by its path from the manifest."""


class RunRecord(Inputs):
    """run.json. It is written just before a run's first step."""

    format_version: int = FORMAT_VERSION
    run_id: str
    dtype: Literal["float32", "bfloat16"]
    """What model.dtype came to on the hardware of the first start."""
    versions: dict[str, str]


class Seal(Record):
    """checkpoint.json and snapshot.json: the files of one folder, each with its SHA-256."""

    format_version: int = FORMAT_VERSION
    run_id: str
    step: int
    snapshot: int | None = None
    """The step of the snapshot that a checkpoint stands on."""
    files: dict[str, str]


class StepRecord(Record):
    """A line of metrics.jsonl."""

    step: int
    loss: float
    learning_rate: float
    grad_norm: float
    tokens: int
    supervised_tokens: int
    seconds: float


class EvaluationRecord(Record):
    """A line of metrics.jsonl."""

    step: int
    split: Literal["validation"]
    loss: float
    perplexity: float
    rows: int
    supervised_tokens: int


class AdapterRecord(Record):
    """kubetune.json in adapter/: what peft's config has no place for."""

    format_version: int = FORMAT_VERSION
    type: str
    run_id: str
    snapshot: int | None = None
    """The step of the run's snapshot that the adapter stands on."""
    quantization: str = "none"
    merges: int = 0
