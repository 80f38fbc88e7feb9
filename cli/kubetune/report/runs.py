"""What a report says of a run, read from its directory."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from kubetune_api.base import leaves
from kubetune_api.records import EvaluationRecord, Result, Start, StepRecord
from kubetune_api.runid import definition, run_id
from kubetune_api.spec import Spec
from kubetune_trainer.storage.rundir import RunDirectory

_SAMPLED_STEPS = 6


@dataclass(frozen=True)
class Run:
    label: str
    spec: Spec
    result: Result | None
    steps: list[StepRecord]
    evaluations: list[EvaluationRecord]
    starts: list[Start]

    @property
    def run_id(self) -> str:
        return run_id(self.spec)

    @property
    def restarts(self) -> list[Start]:
        return [start for number, start in enumerate(self.starts) if number or start.step]

    @property
    def merges(self) -> list[int]:
        """The last step is followed by none."""
        every = self.spec.relora.every if self.spec.relora else 0
        return list(range(every, len(self.steps), every)) if every else []

    @property
    def tokens(self) -> int:
        return sum(step.tokens for step in self.steps)

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def duration(self) -> timedelta:
        return timedelta(seconds=round(self.seconds))

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.evaluations for name in record.metric_values))

    @property
    def sampled_steps(self) -> list[StepRecord]:
        """A few of the steps that have samples, evenly spaced from the first to the last."""
        steps = [step for step in self.steps if step.samples]
        places = (round(part * (len(steps) - 1) / (_SAMPLED_STEPS - 1)) for part in range(_SAMPLED_STEPS))
        return [steps[at] for at in dict.fromkeys(places)] if steps else []

    def exported(self, split: str) -> EvaluationRecord | None:
        """Return a split's last evaluation, or under early stopping the best one."""
        best = self.result.best_step if self.result else None
        records = [record for record in self.evaluations if record.split == split and best in (None, record.step)]
        return records[-1] if records else None

    def final(self, split: str, name: str) -> float | None:
        record = self.exported(split)
        return record.metric_values.get(name) if record else None


def headline_figures(runs: Sequence[Run]) -> list[tuple[str, str]]:
    """List the split and name of each figure by which runs are compared: the losses, and whatever was scored."""
    scored = (
        (record.split, name)
        for run in runs
        for record in run.evaluations
        for name in (*(["reward"] if record.reward is not None else []), *(record.metrics or ()))
    )
    return [("validation", "loss"), ("test", "loss"), *dict.fromkeys(scored)]


def read_runs(paths: Sequence[Path]) -> list[Run]:
    directories = [RunDirectory(path) for path in paths]
    manifests = [directory.manifest() for directory in directories]
    names = Counter(manifest.name for manifest in manifests)
    runs = []
    for directory, manifest in zip(directories, manifests, strict=True):
        records = directory.metrics()
        steps = [record for record in records if isinstance(record, StepRecord)]
        evaluations = [record for record in records if isinstance(record, EvaluationRecord)]
        label = manifest.name if names[manifest.name] == 1 else str(directory.root)
        runs.append(Run(label, manifest.spec, directory.result(), steps, evaluations, directory.starts()))
    return runs


def settings_of(runs: Sequence[Run]) -> list[tuple[str, list[str]]]:
    """List each defining field that some run sets, with its value in every run. Those that differ come first."""
    names = dict.fromkeys(name for run in runs for name in definition(run.spec))
    names |= dict.fromkeys(f"training.{field}" for run in runs for field in run.spec.changed_defaults)
    resolved = [dict(leaves(run.spec.resolved())) | _changed_defaults(run.spec) for run in runs]
    rows = [(name, [_shown(values.get(name, "")) for values in resolved]) for name in names]
    return sorted(rows, key=lambda row: len(set(row[1])) == 1)


def _changed_defaults(spec: Spec) -> dict[str, object]:
    fields = ["learningRate", *spec.changed_defaults]
    return {f"training.{field}": spec.value("training", field) or "from the data" for field in fields}


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
