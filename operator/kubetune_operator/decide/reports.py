"""Copies the trainers' progress reports and termination messages into the status."""

import re

from kubetune_api.objects import Reason
from kubetune_api.records import Result, Saved
from kubetune_api.runid import run_id
from kubetune_api.spec import Spec
from kubetune_operator.decide.builder import DecisionBuilder, Event
from kubetune_operator.observe import untrusted

_MAX_MERGE_EVENTS = 20


def apply(builder: DecisionBuilder) -> None:
    """Update the status from each report. A new checkpoint resets the count of failures."""
    results = [pod.exit.result for pod in sorted(builder.pods, key=lambda pod: -pod.node) if pod.exit]
    for report in (*_late_results(builder), builder.seen.report, *results):
        if report:
            _follow_directory(builder, report.run_id)
        if report is None or report.run_id != builder.status.run_id:
            continue
        if report.progress and report.progress.step:
            builder.set(progress=report.progress)
        if report.evaluations:
            builder.set(evaluations=untrusted.evaluations(report.evaluations))
        if saved := _newer(builder, report.checkpoint, builder.status.checkpoint):
            builder.set(checkpoint=saved, failures=0)
        if saved := _newer(builder, report.snapshot, builder.status.snapshot):
            _emit_merge_events(builder, saved.step, report.resumed_step or 0)
            builder.set(snapshot=saved)


def _follow_directory(builder: DecisionBuilder, reported: str | None) -> None:
    """Adopt the run id's suffix, which the trainer adds where the usual directory is another job's."""
    if reported != builder.status.run_id and re.fullmatch(f"{builder.plain_run_id}-[0-9a-f]{{10}}", reported or ""):
        builder.set(run_id=reported)
        builder.forget_progress()


def _late_results(builder: DecisionBuilder) -> list[Result]:
    """Return the results of pods that saved and were deleted, but were seen only after the next attempt began."""
    status, failure = builder.status, builder.status.last_failure
    has_same_child = builder.child and builder.child.attempt < status.attempt
    was_lost = (
        failure and failure.attempt == status.attempt - 1 and status.start_time and status.start_time <= failure.time
    )
    if not (has_same_child or was_lost):  # it may have been of another run or claim
        return []
    exits = [pod.exit for pod in builder.seen.departed if pod.attempt == status.attempt - 1]
    results = [ended.result for ended in exits if ended and ended.result]
    return [result for result in results if _newer(builder, result.checkpoint, status.checkpoint)]


def _newer(builder: DecisionBuilder, saved: Saved | None, before: Saved | None) -> Saved | None:
    is_ours = saved and saved.path.startswith(f"{builder.run_dir}/")
    return saved if saved and is_ours and (before is None or saved.step > before.step) else None


def _emit_merge_events(builder: DecisionBuilder, newest: int, resumed: int) -> None:
    """Emit an event for each ReLoRA merge. Several may fall between two reports, but the spec has their steps."""
    if not isinstance(builder.spec, Spec) or not builder.spec.relora or run_id(builder.spec) != builder.plain_run_id:
        return
    every = builder.spec.relora.every  # A run that a revert has brought back announced its merges at the time.
    known = builder.status.snapshot.step if builder.status.snapshot else resumed - resumed % every
    for step in range(known + every, newest + 1, every)[-_MAX_MERGE_EVENTS:]:
        builder.events.append(
            Event(Reason("Merged", f"Merge {step // every}: the base has the adapter of step {step}."))
        )
