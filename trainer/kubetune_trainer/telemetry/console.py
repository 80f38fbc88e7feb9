"""Logs progress: a bar on a terminal, and plain lines anywhere else."""

import logging
import math
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from kubetune_api.records import EvaluationRecord, Sample, StepRecord
from kubetune_api.text import printable
from kubetune_trainer.telemetry.events import Checkpointed, Event, Merged, Started, StoppedEarly
from kubetune_trainer.telemetry.history import History

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 1
_SECONDS_BETWEEN_SAMPLES = 60
_CHARACTERS = 200
_WORST_ROWS = 3


class ConsoleLog:
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console) if console.file.isatty() else None
        self._last_line = self._last_samples = -math.inf

    def on_event(self, event: Event, history: History) -> None:
        match event:
            case Started(checkpoint):
                if checkpoint:
                    log.info("Resuming from step %d of %d", checkpoint.step, history.total_steps)
                if self._bar:
                    self._bar.add_task("", total=history.total_steps, completed=history.step)
                    self._bar.start()
            case StepRecord():
                self._show(event, history)
                self._show_samples(event, history)
            case Merged(snapshot):
                log.info("step %d: merged the adapter into %s", snapshot.step, snapshot.path)
            case EvaluationRecord():
                _log_evaluation(event)
            case StoppedEarly(step):
                log.info("step %d: validation shows no more improvement, so training stops early", step)
            case Checkpointed(checkpoint):
                log.info("step %d: saved %s", checkpoint.step, checkpoint.path)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _show(self, record: StepRecord, history: History) -> None:
        progress = history.progress()
        left = timedelta(seconds=progress.eta_seconds or 0)
        metrics = (
            f"loss {record.loss:.4f}{_task_metrics(record)}, {progress.tokens_per_second:,.0f} tokens/s, {left} left"
        )
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=record.step, description=metrics)
        elif record.step == history.total_steps or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("step %d/%d: %s", record.step, history.total_steps, metrics)

    def _show_samples(self, record: StepRecord, history: History) -> None:
        is_due = record.step == history.total_steps or time.monotonic() - self._last_samples >= _SECONDS_BETWEEN_SAMPLES
        if record.samples and is_due:
            self._last_samples = time.monotonic()
            for sample in record.samples:
                log.info("  sampled at step %d: %s", record.step, _scored(sample))


def _log_evaluation(record: EvaluationRecord) -> None:
    metrics = f"loss {record.loss:.4f} over {record.rows} rows{_task_metrics(record)}"
    log.info("step %d: %s %s", record.step, record.split, metrics)
    for length, perplexity in (record.perplexity_by_length or {}).items():
        log.info("  perplexity at %s tokens: %.4g", length, perplexity)
    for sample in record.samples or ():  # As literals: the text must not be able to steer the terminal.
        log.info("  %r -> %r", sample.prompt[-_CHARACTERS:], sample.generated)
    for sample in (record.worst or [])[:_WORST_ROWS]:
        log.info("  among the worst: %s", _scored(sample))


def _scored(sample: Sample) -> str:
    expected = f", expected {_shortened(sample.expected)!r}" if sample.expected else ""
    row = printable(sample.where) if sample.where else repr(sample.prompt[-_CHARACTERS:])
    return f"{row} -> {_shortened(sample.generated)!r}{expected}{_listed(sample.scores or {})}"


def _shortened(text: str) -> str:
    """Keep both ends, since a reply's answer often comes last."""
    half = _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _task_metrics(record: StepRecord | EvaluationRecord) -> str:
    """List the task's figures in words, and the scorers' under the names that the job gave them."""
    own = {name.replace("_", " "): value for name, value in record.task_metrics.items()}
    return _listed(own) + _listed(record.metrics or {})


def _listed(figures: dict[str, float]) -> str:
    return "".join(f", {name} {value:.4g}" for name, value in figures.items())
