"""The policy for the active attempt, from its child's creation until its last pod has stopped."""

from datetime import timedelta

from kubetune_api.errors import StalledError
from kubetune_api.objects import Reason, is_terminating
from kubetune_api.spec import Spec
from kubetune_api.status import Child, Ending, Failure, Model, Phase
from kubetune_operator.decide import blockers, deadline, failure_policy, preparation, presentation, queues
from kubetune_operator.decide.builder import (
    PATIENCE,
    SETTLING,
    WAITING_SECONDS,
    DecisionBuilder,
    Event,
    PhaseAndReason,
)
from kubetune_operator.objects.backends import BACKENDS
from kubetune_operator.objects.resources import Delete
from kubetune_operator.observe import untrusted
from kubetune_operator.observe.observation import INVALID

_TO_FOLLOW = timedelta(seconds=3)  # A pod whose peer has failed ends by itself within this, and its log is kept.
_HUNG_GRACE_SECONDS = 5
_MAX_REASONS = 32
_UNHINDERED = ("Preparing", "Queued", "Starting", "Running")


def sync(builder: DecisionBuilder, record: Child) -> PhaseAndReason | None:
    """Advance the attempt. Returns the job's phase while the attempt lasts, or None once it is over."""
    if builder.child and builder.child.queued and not (record.queue or record.pod_uids):
        builder.set(active_since=None)  # Kueue has held it from the start, although it named no queue.
    ending = _detect_failure(builder, record) or _stop_requested(builder, record)
    if ending is None:
        return _sync_running(builder, record)
    why = builder.clean(Reason(ending.reason, ending.message))
    ending = ending.model_copy(update={"reason": why.reason, "message": why.message})
    builder.set_child(ending=ending)
    for pod in builder.pods:
        if pod.exit and pod.exit.result and (path := failure_policy.exported(pod, builder.run_dir)):
            digest = untrusted.digest(pod.exit.result.model_digest)
            builder.set(model=Model(claim_name=record.claim_name, path=path), model_digest=digest)
    if _terminate(builder, record, ending):
        _conclude(builder, record, ending)
        return None
    builder.requeue_after(1)
    return _phase_while_ending(builder, record, ending), why


def _phase_while_ending(builder: DecisionBuilder, record: Child, ending: Ending) -> Phase:
    if ending.cause in ("Finished", "Fatal") or ending.reason in ("Suspending", deadline.EXCEEDED) or record.prepares:
        return builder.status.phase or "Pending"
    return "Queued" if ending.reason == queues.PREEMPTED.reason else "Restarting"


def _detect_failure(builder: DecisionBuilder, record: Child) -> Ending | None:
    """Find an ending that the operator did not ask for."""
    child = builder.child
    ending = failure_policy.find_ending(record, child, builder.pods, builder.present, builder.run_dir, builder.now)
    if queues.was_preempted(builder, record, ending):
        builder.events.append(Event(queues.PREEMPTED, warning=True))
        return builder.ending("Requested", queues.PREEMPTED)
    if record.prepares and not record.ending:
        return preparation.find_ending(builder, ending)
    if ending is None or record.ending:
        return ending
    if child and child.final and child.attempt < builder.status.attempt and not record.pod_uids:
        return builder.ending("Requested", Reason("ChildEnded", ending.message))  # from the attempt before
    if ending.cause == "Symptom" and (blocker := blockers.of_pods(builder, record)):
        return builder.ending("Disruption", blocker)  # The pods that did start have given up waiting.
    return ending


def _stop_requested(builder: DecisionBuilder, record: Child) -> Ending | None:
    if isinstance(builder.spec, Spec) and builder.spec.suspend:
        return builder.ending("Requested", Reason("Suspending", "Saving a checkpoint."))
    if builder.link.is_withdrawn or builder.has_new_upstream_model:
        message = f"Job {builder.seen.job.from_job} may change the model that this run reads. Saving a checkpoint."
        return builder.ending("Requested", Reason("UpstreamChanged", message))
    if builder.is_outdated(record) or _is_misplaced(builder, record):
        message = "The spec was edited. Saving a checkpoint before starting again."
        return builder.ending("Requested", Reason("Edited", message))
    if overdue := deadline.exceeded(builder):
        return builder.ending("Requested", overdue)
    has_started = any(pod.address or pod.exit for pod in builder.pods)
    if builder.child and not has_started and (builder.seen.claim is None or is_terminating(builder.seen.claim)):
        return builder.ending("Requested", Reason("ClaimDeleted", f"Claim {record.claim_name} was deleted."))
    refusal = blockers.of_pods(builder, record) if builder.child else builder.refusal
    if refusal and refusal.reason == INVALID:
        return builder.ending("Fatal", refusal)
    if frozen := _frozen(builder, record):
        return builder.ending("Symptom", frozen)
    return None


def _is_misplaced(builder: DecisionBuilder, record: Child) -> bool:
    """Return whether to start again under other defaults or another queue. It takes an edit, or a job that is stuck."""
    if record.placement_hash is None or record.placement_hash == builder.placement_hash:
        return False
    if record.placement_hash.partition(".")[0] != builder.placement_hash.partition(".")[0]:
        return True  # A field was set to its built-in default, over the administrator's, or the reverse.
    if builder.child and builder.child.queued and record.queue not in (None, builder.queue):
        return True
    shown = presentation.ready(builder.status.conditions)
    return shown is not None and shown.reason not in _UNHINDERED


def _frozen(builder: DecisionBuilder, record: Child) -> Reason | None:
    """Detect a pod that has stopped answering. A trainer ends its own hangs, unless its launcher hangs too."""
    if not isinstance(builder.spec, Spec) or record.silent_since is None or builder.seen.report:
        return None
    timeout = builder.spec.runtime.stall_timeout_seconds
    if builder.now < record.silent_since + timedelta(seconds=timeout) + PATIENCE:
        return None
    message = f"The first pod of {record.name} has not answered for {timeout} seconds (runtime.stallTimeoutSeconds)."
    return Reason(StalledError.reason, message)


def _sync_running(builder: DecisionBuilder, record: Child) -> PhaseAndReason:
    if (child := builder.child) is None:
        builder.create(record)
        if builder.refusal:
            return builder.starting_phase, builder.blocked_by(blockers.advised(builder.refusal))
        # The last refusal stays on show, so that trying again does not make the status flicker.
        shown = presentation.ready(builder.status.conditions)
        return builder.status.phase or "Pending", shown or builder.starting(record)
    builder.set_child(uid=child.uid)
    if child.queued:
        return queues.waiting(builder, record, child)
    if record.queue:
        queues.start_pods(builder, record, child)
    else:
        builder.set_child(pod_uids=sorted(builder.present)[:1000])
        if child.queue and builder.present and not record.generation:
            builder.set_child(generation=child.generation)
    started = {pod.node for pod in builder.pods if pod.address or pod.exit}
    if started and len(started | child.completed) >= record.nodes and not record.prepares:
        silent = record.answered and builder.seen.report is None
        builder.set_child(answered=record.answered or bool(builder.seen.report))
        builder.set_child(silent_since=(record.silent_since or builder.now) if silent else None)
        builder.requeue_after(builder.settings.poll_seconds)
        return "Running", Reason("Running", f"Attempt {builder.status.attempt} is running as {record.name}.")
    unsettled = (child.created + SETTLING - builder.now).total_seconds()
    builder.requeue_after(unsettled + 1 if unsettled >= 0 else WAITING_SECONDS)
    blocker = blockers.of_pods(builder, record)
    return builder.starting_phase, builder.blocked_by(blocker) if blocker else builder.starting(record)


def _terminate(builder: DecisionBuilder, record: Child, ending: Ending) -> bool:
    """Terminate the attempt's pods. Returns True once none is left running, and none can be started."""
    child, running = builder.child, [pod for pod in builder.live if pod.uid in builder.present]
    not_deleted = [pod for pod in running if pod.deadline is None]
    if ending.reason == StalledError.reason and all(pod.exit.in_phase for pod in builder.pods if pod.exit):
        # Any sooner, and the controller would take the pod with the stacks in its log for running, and delete it too.
        # With one node hung the others cannot save, and one that is frozen would use up its whole grace period.
        # For a pod that its controller has already deleted it is too late: the kubelet keeps to the first period.
        builder.actions += [pod.deletion(_HUNG_GRACE_SECONDS) for pod in not_deleted]
        not_deleted = []
    has_logs = ending.cause not in ("Requested", "Disruption") and any(pod.exit for pod in builder.pods)
    is_harmless = child is None or builder.is_finished(child) or queues.outlives(record, child, ending)
    patience = _TO_FOLLOW if is_harmless and ending.cause not in ("Finished", "Fatal") else PATIENCE
    if not (child and has_logs and builder.now < ending.time + patience):
        if child and not is_harmless:
            builder.actions.append(Delete(BACKENDS[child.backend].resource, child.name))
        builder.actions += [pod.deletion() for pod in not_deleted]
    return is_harmless and not running


def _conclude(builder: DecisionBuilder, record: Child, ending: Ending) -> None:
    """Count the attempt's ending. This happens once, in the write that marks it as stopped."""
    builder.set_child(stopped=True, pod_uids=[], silent_since=None)
    if ending.cause == "Finished":
        builder.set(completion_time=builder.now)
    if ending.reason in (preparation.PREPARED.reason, preparation.SKIPPED) and record.prepares:
        builder.set(prepared=record.spec_hash, failures=0)
        builder.events.append(Event(Reason(ending.reason, ending.message), ending.reason == preparation.SKIPPED))
    if ending.cause in ("Finished", "Requested"):
        return
    counts = ending.cause in failure_policy.COUNTED_AS_FAILURE
    failure = Failure(reason=ending.reason, message=ending.message, attempt=builder.status.attempt, time=ending.time)
    builder.set(last_failure=failure, failures=builder.status.failures + counts)
    builder.events.append(Event(Reason(ending.reason, ending.message), warning=True))
    if builder.is_outdated(record):
        builder.set(failures=0)  # the edit may be the cure
    elif ending.cause == "Fatal" or (counts and builder.status.failures > builder.cluster.max_restarts):
        builder.set(completion_time=builder.now)
    else:
        by_reason = builder.status.restarts_by_reason
        reason = ending.reason if ending.reason in by_reason or len(by_reason) < _MAX_REASONS else "Other"
        by_reason = by_reason | {reason: by_reason.get(reason, 0) + 1}
        builder.set(restarts=builder.status.restarts + 1, restarts_by_reason=by_reason)
