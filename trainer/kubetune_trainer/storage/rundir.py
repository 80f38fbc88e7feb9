"""The layout of a run directory, and how its records are read."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import ValidationError

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest, load_manifest
from kubetune_api.records import (
    FORMAT_VERSION,
    EvaluationRecord,
    ExportRecord,
    Finished,
    Report,
    Result,
    RunRecord,
    Saved,
    Start,
    StepRecord,
    parse_metrics,
)
from kubetune_api.runid import run_id, step_selection
from kubetune_trainer.storage.volume import is_in_a_pod

T = TypeVar("T")

JOB, RECORD, METRICS, RESULT = "job.yaml", "run.json", "metrics.jsonl", "result.json"
CHECKPOINTS, SNAPSHOTS, MODEL, ADAPTER = "checkpoints", "snapshots", "model", "adapter"
IMAGES, LIMITS, STARTS, TRACKING = "image-hashes.json", ".limits", "starts.jsonl", "tracking"
EXPORT_RECORD, REPLACED = "export.json", "replaced"

EXPORTS = (MODEL, ADAPTER)
CONTENTS = (RESULT, *EXPORTS, CHECKPOINTS, SNAPSHOTS, METRICS, STARTS, TRACKING, LIMITS, IMAGES, RECORD, JOB)
"""All that a run writes or replaces."""

_MOST_NAMED = 5


@dataclass(frozen=True)
class RunDirectory:
    root: Path

    def __truediv__(self, name: str) -> Path:
        return self.root / name

    def with_suffix(self, suffix: str) -> Self:
        return type(self)(Path(f"{self.root}{suffix}"))

    def checkpoint(self, step: int) -> Path:
        return self.root / CHECKPOINTS / f"step-{step:08d}"

    def snapshot(self, step: int) -> Path:
        return self.root / SNAPSHOTS / f"step-{step:08d}"

    def checkpoint_steps(self) -> list[int]:
        return _steps_in(self / CHECKPOINTS)

    def snapshot_steps(self) -> list[int]:
        return _steps_in(self / SNAPSHOTS)

    def newest_checkpoint(self) -> Saved | None:
        steps = self.checkpoint_steps()
        return Saved(step=steps[-1], path=str(self.checkpoint(steps[-1]))) if steps else None

    def record(self) -> RunRecord | None:
        """Read run.json. Returns None if the run has not begun."""
        try:
            values = json.loads((self / RECORD).read_bytes())
            if values["formatVersion"] > FORMAT_VERSION:
                raise InputError(f"{self.root} was written by a newer kubetune. Upgrade to open it")
            record = RunRecord.model_validate(values)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self / RECORD} is damaged. Restore it, or {how_to_start_again()}") from None
        return record if record.finished else record.model_copy(update={"finished": self._released_end(record)})

    def require_record(self) -> RunRecord:
        """Read run.json for a command that is given the run by name, or raise."""
        if record := self.record():
            return record
        if outer := next((folder for folder in self.root.parents[:2] if (folder / RECORD).exists()), None):
            raise InputError(f"{self.root} is not a run directory. It lies in the run {outer}")
        runs = sorted(path.parent for pattern in ("*", "*/*") for path in self.root.glob(f"{pattern}/{RECORD}"))
        hint = f". The runs inside it: {', '.join(map(str, runs[:_MOST_NAMED]))}" if runs else ""
        raise InputError(f"{self.root} is not a run directory: it has no {RECORD}{hint}")

    def manifest(self) -> Manifest:
        """Read job.yaml, which must still define the run that run.json names."""
        return self._manifest_of(self.require_record())

    def metrics(self) -> list[StepRecord | EvaluationRecord]:
        return self._parsed(METRICS, parse_metrics)

    def starts(self) -> list[Start]:
        return self._parsed(STARTS, lambda text: list(map(Start.model_validate_json, text.splitlines())))

    def result(self) -> Result | None:
        try:
            return Result.model_validate_json((self / RESULT).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def has_succeeded(self) -> bool:
        return (result := self.result()) is not None and result.outcome == "Succeeded"

    def has_export(self, name: str) -> bool:
        """Whether model/ or adapter/ holds an export, whole or not, and not only the user's files."""
        record = read_export_record(self / name)
        return bool(record.files) if record else any((self / name).glob("*.safetensors"))

    def holds_work(self) -> bool:
        """Whether there is anything here that took training to make."""
        return bool(self.checkpoint_steps()) or any(map(self.has_export, EXPORTS))

    def _manifest_of(self, record: RunRecord) -> Manifest:
        advice = "Undo the change, or run the original manifest again, which rewrites it"
        try:
            manifest = load_manifest(self / JOB)
        except InputError as error:
            raise InputError(f"{error}. {advice}") from None
        if run_id(manifest.spec) != record.run_id:
            raise InputError(f"{self / JOB} was edited, and no longer defines run {record.run_id}. {advice}")
        return manifest

    def _released_end(self, record: RunRecord) -> Finished | None:
        """Reconstruct the end of a run of release 0.1.0, which recorded it only in result.json and job.yaml."""
        if (result := self.result()) and result.outcome == "Succeeded":
            with suppress(InputError):
                spec, step = self._manifest_of(record).spec, result.best_step or result.steps
                report = Report.model_validate(dict(result)).of_step(step, self.metrics())
                return Finished(
                    step=step, selection=step_selection(spec), report=report, unlisted_dtype=spec.export.dtype
                )
        return None

    def _parsed(self, name: str, parse: Callable[[str], list[T]]) -> list[T]:
        try:
            return parse((self / name).read_text(encoding="utf-8"))
        except FileNotFoundError:
            return []
        except (ValueError, TypeError):
            raise InputError(f"{self / name} is damaged. Restore it, or delete it") from None


def read_export_record(folder: Path) -> ExportRecord | None:
    try:
        return ExportRecord.model_validate_json((folder / EXPORT_RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


def how_to_start_again() -> str:
    """Word the advice so that it can be followed where the trainer runs: a cluster has no --overwrite."""
    new_run = "change data.version to start a new run"
    if is_in_a_pod():
        return new_run
    return f"{new_run} (to v2, say, with a new --output if you give one), or replace this one with --overwrite"


def _steps_in(folder: Path) -> list[int]:
    """List the steps of a folder's checkpoints or snapshots, oldest first."""
    names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in folder.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)
