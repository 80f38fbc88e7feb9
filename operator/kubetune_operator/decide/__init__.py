"""The operator's whole policy, as a pure function: what is observed -> the status, and what to do.

The status is written before anything is done, and every action follows from the written status. The operator may
therefore be killed between any two API calls. An attempt goes through these states:

    recorded -> created -> ending -> stopped

and the next one is recorded only when no pod of an earlier one may still write.
"""

from dataclasses import dataclass
from datetime import datetime

from kubetune_api.spec import Spec
from kubetune_api.status import Phase, Status
from kubetune_operator import storage
from kubetune_operator.backends import BACKENDS
from kubetune_operator.decide import between, deadline, presentation, reports, underway
from kubetune_operator.decide.draft import Draft, Event
from kubetune_operator.observation import Observation, Why
from kubetune_operator.resources import PODS, Action, Delete
from kubetune_operator.settings import Settings

__all__ = ["Decision", "Event", "decide"]


@dataclass(frozen=True)
class Decision:
    status: Status
    events: tuple[Event, ...]
    actions: tuple[Action, ...]
    recheck_seconds: float
    """When to look again if nothing happens."""

    def is_routine(self, before: Status) -> bool:
        """Whether it would do no harm even if what was observed is out of date: it does nothing, and ends nothing."""
        goes_on = self.status.child is not None and self.status.child.ending is None
        return not self.actions and (goes_on or self.status == before)


def decide(seen: Observation, settings: Settings, now: datetime) -> Decision:
    draft = Draft(seen, settings, now)
    reports.note(draft)
    record = draft.status.child
    outlook = underway.follow(draft, record) if record and not record.stopped else None
    phase, why = outlook or between.move_on(draft)
    deadline.keep_time(draft, phase)
    _tidy(draft)
    _present(draft, phase, draft.clean(why))
    return Decision(draft.status, tuple(draft.events), tuple(draft.actions), draft.recheck_seconds)


def _tidy(draft: Draft) -> None:
    """Remove the attempts that are over, but for the latest and the last lost one that still has logs."""
    record, failure, attempt = draft.status.child, draft.status.last_failure, draft.status.attempt
    over = attempt if record and record.stopped else attempt - 1
    with_logs = {pod.attempt for pod in draft.seen.pods if pod.exit and not pod.deadline}
    lost = with_logs & {child.attempt for child in draft.seen.children if failure and child.attempt <= failure.attempt}
    kept = [attempt, max(lost, default=None)]
    if storage.is_going(draft.seen.claim) and not draft.status.completion_time:
        kept = []  # even a pod that has ended holds its claim, and the next attempt waits for a new one
    stale = [
        Delete(BACKENDS[child.backend].resource, child.name)
        for child in draft.seen.children
        if child.attempt <= over and not (draft.is_spent(child) and child.attempt in kept)
    ]
    stale += [Delete(PODS, pod.name) for pod in draft.live if pod.attempt <= over and pod.deadline is None]
    draft.actions[:0] = stale
    if isinstance(draft.spec, Spec):
        draft.actions += storage.follow_delete_with_job(draft.job, draft.cluster, draft.seen.claim)


def _present(draft: Draft, phase: Phase, why: Why) -> None:
    if phase != draft.status.phase and phase not in ("Pending", "Restarting"):
        draft.events.append(Event(Why(phase, why.message), warning=phase == "Failed"))
    generation = draft.seen.job.generation
    draft.set(
        phase=phase,
        observed_generation=generation,
        image=draft.image,
        conditions=presentation.conditions(draft.status.conditions, phase, why, generation, draft.now),
        display=presentation.display(draft.status.progress, phase),
    )
