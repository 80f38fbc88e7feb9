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
