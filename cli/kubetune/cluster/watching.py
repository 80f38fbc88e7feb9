"""`kubetune watch`: a job's status, told as it changes."""

import json
import math
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as ProgressBars

from kubetune.cluster.differences import as_settings, differing_fields
from kubetune.cluster.jobs import is_observed, spec_of, status_of
from kubetune.cluster.kubectl import JOBS, Kubectl
from kubetune.cluster.screen import as_figures, bar, print_table, say
from kubetune_api import upstream
from kubetune_api.errors import (
    BelowRequirementError,
    DivergedError,
    ExitCode,
    InputError,
    KubetuneError,
    UnreachableError,
)
from kubetune_api.identity import Object
from kubetune_api.records import Progress
from kubetune_api.spec import Spec
from kubetune_api.status import Status

_SECONDS_OF_OUTAGE = 600
_SECONDS_BETWEEN_LINES = 10
_MOST_MERGES = 20
_EXIT_CODES = {
    "InvalidSpec": ExitCode.BAD_INPUT,
    InputError.reason: ExitCode.BAD_INPUT,
    DivergedError.reason: ExitCode.DIVERGED,
    BelowRequirementError.reason: ExitCode.BELOW_REQUIREMENT,
}
# A job that is pending for one of these reasons goes on only when somebody changes another job.
_HELD_UP = {
    upstream.FAILED: ExitCode.ERROR,
    upstream.SUSPENDED: ExitCode.INTERRUPTED,
    upstream.CYCLE: ExitCode.BAD_INPUT,
    upstream.NO_MODEL: ExitCode.BAD_INPUT,
}
_LOSSES = {"loss", "perplexity"}


def watch_jobs(kubectl: Kubectl, names: Sequence[str]) -> ExitCode:
    """Follow jobs until each has finished or is suspended. Several end with a table that compares them."""
    columns = (
        TextColumn("{task.fields[job]}step"),
        MofNCompleteColumn(),
        BarColumn(),
        TextColumn("{task.description}"),
    )
    try:
        with bar(*columns) as shown, closing(_versions(kubectl, names)) as versions:
            jobs = {name: _Watched(name, f"{name}: " if len(names) > 1 else "", shown) for name in names}
            for name, job in versions:
                if job is None and len(names) == 1:
                    raise KubetuneError(f"{name} was deleted")
                jobs[name].update(job)
                if all(watched.code is not None for watched in jobs.values()):
                    break
    except KeyboardInterrupt:
        say(f"{', '.join(names)} will go on. To follow a job again: {kubectl.advice('watch', names[0])}")
        return ExitCode.INTERRUPTED
    if len(names) > 1:
        differences = differing_fields([watched.spec for watched in jobs.values()])
        print_table([watched.row(fields) for watched, fields in zip(jobs.values(), differences, strict=True)])
    if done := [name for name in names if jobs[name].code == ExitCode.DONE]:
        say(f"To download {'one' if len(names) > 1 else 'it'}: {kubectl.advice('fetch', done[0])}")
    causes_first = sorted(jobs.values(), key=lambda watched: watched.is_held_up)
    codes = [watched.code for watched in causes_first if watched.code]
    return min(codes, key=lambda code: code == ExitCode.INTERRUPTED, default=ExitCode.DONE)


class _Watched:
    """One job, and what has been told of it."""

    def __init__(self, name: str, prefix: str, shown: ProgressBars) -> None:
        self._name, self._prefix, self._shown = name, prefix, shown
        self._task, self._told_at = shown.add_task("", total=None, job=prefix), -math.inf
        self._status, self._is_deleted = Status(), False
        self.code: ExitCode | None = None
        self.spec: Spec | None = None

    @property
    def is_held_up(self) -> bool:
        return _why(self._status)[0] in _HELD_UP

    def update(self, job: Object | None) -> None:
        """Tell what is new in a version of the job. None stands for its deletion."""
        if job is None:
            if self.code is None:
                self.code, self._is_deleted = ExitCode.ERROR, True
                say(f"{self._name} was deleted")
            return
        before, status = self._status, status_of(job)
        if not is_observed(job):
            if before.phase is None and not status.phase:
                say(f"Waiting for the operator to look at {self._name}")
            return
        has_ended = exit_code_of(status) is not None and self.code is None
        if (progress := status.progress) and (progress != before.progress or has_ended):
            metrics = _metrics(progress)
            self._shown.update(self._task, completed=progress.step, total=progress.total_steps, description=metrics)
            if has_ended or (self._shown.disable and time.monotonic() - self._told_at > _SECONDS_BETWEEN_LINES):
                self._told_at = time.monotonic()
                say(f"{self._prefix}step {progress.step}/{progress.total_steps}: {metrics}")
        for line in news(before, status, job["spec"].get("relora", {}).get("every")):
            say(self._prefix + line)
        self._status, self.code, self.spec = status, exit_code_of(status), spec_of(job)

    def row(self, fields: dict[str, object]) -> dict[str, str]:
        status = self._status
        loss = status.progress.eval_loss if status.progress else None
        state = f"{status.phase} ({_why(status)[0]})" if status.phase in ("Failed", "Pending") else status.phase
        metrics = (status.evaluations or {}).get("validation", {})
        return {
            "JOB": self._name,
            "RUN ID": status.run_id or "",
            "STATE": "Deleted" if self._is_deleted else state or "",
            "VALIDATION LOSS": "" if loss is None else f"{loss:.4f}",
            "VALIDATION": as_figures({name: value for name, value in metrics.items() if name not in _LOSSES}),
            "TEST": as_figures((status.evaluations or {}).get("test", {})),
            "DIFFERENCES": as_settings(fields),
        }


def exit_code_of(status: Status) -> ExitCode | None:
    """Return the exit status of a job that has ended or cannot go on, or None while it does."""
    if status.phase == "Pending":
        return _HELD_UP.get(_why(status)[0])
    if status.phase == "Failed":
        return _EXIT_CODES.get(_why(status)[0], ExitCode.ERROR)
    return {"Succeeded": ExitCode.DONE, "Suspended": ExitCode.INTERRUPTED}.get(status.phase or "")


def news(before: Status, now: Status, merge_every: int | None) -> Iterator[str]:
    """Describe what changed between two statuses. The steps of merges that fell between follow from the spec."""
    if before.run_id not in (None, now.run_id):
        yield f"The job is now run {now.run_id}" if now.run_id else "The job will be a new run"
        before = Status()
    if merge_every and now.snapshot:
        known = before.snapshot.step if before.snapshot else 0
        for step in range(known + merge_every, now.snapshot.step + 1, merge_every)[-_MOST_MERGES:]:
            yield f"step {step}: merged the adapter"
    for split, values in (now.evaluations or {}).items():  # The validation loss is told with the steps.
        if values != (before.evaluations or {}).get(split) and (split == "test" or values.keys() - _LOSSES):
            yield f"{split}: {as_figures(values)}"
    # A status keeps its last failure for ever, so only one that comes while this run is watched is news.
    if before.phase and now.restarts > before.restarts and (failure := now.last_failure):
        yield f"Restart {now.restarts}, after {failure.reason}: {failure.message}"
    if (now.phase, _why(now)) != (before.phase, _why(before)):
        yield f"{now.phase}: {_why(now)[1]}"


def _why(status: Status) -> tuple[str, str]:
    return next(((c.reason, c.message) for c in status.conditions if c.type == "Ready"), ("", ""))


def _metrics(progress: Progress) -> str:
    losses = {"loss": progress.loss, "validation loss": progress.eval_loss}
    parts = [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
    parts += [f"{progress.tokens_per_second:,.0f} tokens/s"] if progress.tokens_per_second else []
    parts += [f"{timedelta(seconds=progress.eta_seconds)} left"] if progress.eta_seconds else []
    return ", ".join(parts)


def _versions(kubectl: Kubectl, names: Sequence[str]) -> Generator[tuple[str, Object | None], None, None]:
    """Yield each version of the jobs, and None for a deletion. It reconnects when a watch or the API server ends."""
    uids, heard_at = {kubectl.job(name)["metadata"]["uid"]: name for name in names}, time.monotonic()
    # Given a name in place of a selector, kubectl misses a change that falls between its read and its watch.
    only = [f"--field-selector=metadata.name={names[0]}"] if len(names) == 1 else []
    watch = ("get", JOBS, *only, "--watch", "--output-watch-events", '--output=jsonpath={@}{"\\n"}')
    while True:
        try:
            for uid in uids.keys() - {job["metadata"]["uid"] for job in kubectl.items(JOBS, *only)}:
                yield uids.pop(uid), None
            with kubectl.streams(*watch, "--request-timeout=5m") as (_, lines):
                for event in map(json.loads, lines):
                    if name := uids.get(event["object"].get("metadata", {}).get("uid")):
                        yield name, None if event["type"] == "DELETED" else event["object"]
                        heard_at = time.monotonic()
        except UnreachableError:
            if time.monotonic() - heard_at > _SECONDS_OF_OUTAGE:
                raise
        time.sleep(1)
