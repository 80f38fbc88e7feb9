"""Follows the latest attempt, from its child's creation until its last pod has stopped."""

from datetime import timedelta
from typing import Final

from kubetune_api.errors import StalledError
from kubetune_api.spec import Spec
from kubetune_api.status import Cause, Child, Ending, Failure, Model
from kubetune_operator.backends import BACKENDS
from kubetune_operator.decide import deadline, endings, obstacles, presentation
from kubetune_operator.decide.draft import WAITING_SECONDS, Draft, Event, Outlook
from kubetune_operator.observation import INVALID, Why
from kubetune_operator.resources import PODS, Delete

PATIENCE: Final = timedelta(seconds=15)
"""How long a child's controller has to wind it up. Deleting the child is faster, but takes the logs with it."""

_HUNG_GRACE_SECONDS = 5
_MAX_REASONS = 32


def follow(draft: Draft, record: Child) -> Outlook | None:
    """The outlook while the attempt lasts, or None once it is over."""
    ending = _befallen(draft, record) or _called_off(draft, record)
    if ending is None:
        return _sustain(draft, record)
    why = draft.clean(Why(ending.reason, ending.message))
    ending = ending.model_copy(update={"reason": why.reason, "message": why.message})
    draft.set_child(ending=ending)
    for pod in draft.pods:
        if path := endings.exported(pod, draft.run_dir):
            draft.set(model=Model(claim_name=record.claim_name, path=path))
    if _wind_up(draft, ending):
        _conclude(draft, record, ending)
        return None
    draft.look_again_in(1)
    if ending.cause in ("Finished", "Fatal") or ending.reason in ("Suspending", deadline.EXCEEDED):
        return draft.status.phase or "Pending", why
    return "Restarting", why


def _befallen(draft: Draft, record: Child) -> Ending | None:
    """An ending that the operator did not ask for."""
    ending = endings.find_ending(record, draft.child, draft.pods, draft.present, draft.run_dir, draft.now)
    if ending is None or record.ending:
        return ending
    if draft.child and draft.child.queued and ending.cause not in ("Finished", "Fatal"):
        return None  # Kueue took the pods away. It will start new ones, and the child keeps its place in the queue.
    if ending.cause == "Symptom" and (obstacle := obstacles.to_pods(draft, record)):
        return _ending(draft, "Disruption", obstacle)  # The pods that did start have given up waiting.
    return ending


def _called_off(draft: Draft, record: Child) -> Ending | None:
    if isinstance(draft.spec, Spec) and draft.spec.suspend:
        return _ending(draft, "Requested", Why("Suspending", "Saving a checkpoint."))
    if draft.is_outdated(record):
        message = "The spec was edited. Saving a checkpoint before starting again."
        return _ending(draft, "Requested", Why("Edited", message))
    if overdue := deadline.exceeded(draft):
        return _ending(draft, "Requested", overdue)
    refusal = obstacles.to_pods(draft, record) if draft.child else draft.seen.refusal
    if refusal and refusal.reason == INVALID:
        return _ending(draft, "Fatal", refusal)
    if frozen := _frozen(draft, record):
        return _ending(draft, "Symptom", frozen)
    return None


def _frozen(draft: Draft, record: Child) -> Why | None:
    """A trainer ends its own hangs, unless the process that would do so hangs too."""
    if not isinstance(draft.spec, Spec) or record.silent_since is None or draft.seen.report:
        return None
    timeout = draft.spec.runtime.stall_timeout_seconds
    if draft.now < record.silent_since + timedelta(seconds=timeout) + PATIENCE:
        return None
    message = f"The first pod of {record.name} has not answered for {timeout} seconds (runtime.stallTimeoutSeconds)."
    return Why(StalledError.reason, message)


def _sustain(draft: Draft, record: Child) -> Outlook:
    if draft.child is None:
        draft.create(record)
        if draft.seen.refusal:
            return draft.starting_phase, draft.held_up(obstacles.advised(draft.seen.refusal))
        # The last refusal stays on show, so that trying again does not make the status flicker.
        shown = presentation.ready(draft.status.conditions)
        return draft.status.phase or "Pending", shown or draft.starting(record)
    draft.look_again_in(WAITING_SECONDS)
    if draft.child.queued:
        if record.pod_uids:
            draft.events.append(Event(Why("Requeued", "Kueue took the pods away. They save before they stop."), True))
        draft.set_child(uid=draft.child.uid, pod_uids=[], answered=False, silent_since=None)
        return draft.queued(record)
    draft.set_child(uid=draft.child.uid, pod_uids=sorted(draft.present)[:1000])
    if sum(bool(pod.address or pod.exit) for pod in draft.pods) >= record.nodes:
        silent = record.answered and draft.seen.report is None
        draft.set_child(answered=record.answered or bool(draft.seen.report))
        draft.set_child(silent_since=(record.silent_since or draft.now) if silent else None)
        draft.look_again_in(draft.settings.poll_seconds)
        return "Running", Why("Running", f"Attempt {draft.status.attempt} is running as {record.name}.")
    obstacle = obstacles.to_pods(draft, record)
    return draft.starting_phase, draft.held_up(obstacle) if obstacle else draft.starting(record)


def _wind_up(draft: Draft, ending: Ending) -> bool:
    """Free the attempt's pods. True once none is left running, and none can be started."""
    running = [pod for pod in draft.live if pod.uid in draft.present]
    untold = [pod for pod in running if pod.deadline is None]
    if draft.child and draft.is_spent(draft.child) and not untold:
        return not running
    if ending.reason == StalledError.reason and all(pod.exit.in_phase for pod in draft.pods if pod.exit):
        # Any sooner, and the controller would take the pod with the stacks in its log for running, and delete it too.
        # With one node hung the others cannot save, and one that is frozen would use up its whole grace period.
        # For a pod that its controller has already deleted it is too late: the kubelet keeps to the first period.
        draft.actions += [Delete(PODS, pod.name, _HUNG_GRACE_SECONDS) for pod in untold]
        untold = []
    has_logs = ending.cause not in ("Requested", "Disruption") and any(pod.exit for pod in draft.pods)
    if draft.child and has_logs and draft.now < ending.time + PATIENCE:
        return False
    if draft.child:
        draft.actions.append(Delete(BACKENDS[draft.child.backend].resource, draft.child.name))
    draft.actions += [Delete(PODS, pod.name) for pod in untold]
    return not draft.child and not running


def _conclude(draft: Draft, record: Child, ending: Ending) -> None:
    """Count the attempt's ending. This happens once, in the write that marks it as stopped."""
    draft.set_child(stopped=True, pod_uids=[], silent_since=None)
    if ending.cause == "Finished":
        draft.set(completion_time=draft.now)
    if ending.cause in ("Finished", "Requested"):
        return
    charged = ending.cause in endings.CHARGED
    failure = Failure(reason=ending.reason, message=ending.message, attempt=draft.status.attempt, time=ending.time)
    draft.set(last_failure=failure, failures=draft.status.failures + charged)
    draft.events.append(Event(Why(ending.reason, ending.message), warning=True))
    if draft.is_outdated(record):
        draft.set(failures=0)  # the edit may be the cure
    elif ending.cause == "Fatal" or (charged and draft.status.failures > draft.cluster.max_restarts):
        draft.set(completion_time=draft.now)
    else:
        by_reason = draft.status.restarts_by_reason
        reason = ending.reason if ending.reason in by_reason or len(by_reason) < _MAX_REASONS else "Other"
        by_reason = by_reason | {reason: by_reason.get(reason, 0) + 1}
        draft.set(restarts=draft.status.restarts + 1, restarts_by_reason=by_reason)


def _ending(draft: Draft, cause: Cause, why: Why) -> Ending:
    return Ending(cause=cause, reason=why.reason, message=why.message, time=draft.now)
