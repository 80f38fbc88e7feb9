"""The policy between attempts: whether the job is done, must wait, or starts its next attempt."""

from datetime import timedelta

from kubetune_api import upstream
from kubetune_api.claims import claim_name, needs_replacing
from kubetune_api.errors import UnreachableError
from kubetune_api.identity import volumes_hash
from kubetune_api.objects import Reason
from kubetune_api.runid import run_id
from kubetune_api.spec import Spec
from kubetune_api.status import BackendName, Child, Ending, Failure, Status
from kubetune_operator.decide import blockers, deadline, failure_policy, preparation, queues
from kubetune_operator.decide.builder import DecisionBuilder, Event, PhaseAndReason, export_hash, spec_hash
from kubetune_operator.objects import claims
from kubetune_operator.objects.backends import BACKENDS

_UNREACHABLE_SECONDS = (30, 90, 300)  # The Hub counts requests in windows of five minutes.
_SUSPENDED = Reason("Suspended", "Set spec.suspend to false to go on from the last checkpoint.")
_NO_KUBEFLOW = Reason(
    "BackendMissing",
    "The cluster has no PyTorchJob CRD. Install Kubeflow's Training Operator, or set cluster.backend to job.",
)


def sync_between_attempts(builder: DecisionBuilder) -> PhaseAndReason:
    if not isinstance(builder.spec, Spec):
        return "Failed", builder.spec
    _apply_spec_edit(builder, builder.spec)
    if model := builder.status.model:
        return "Succeeded", Reason("Succeeded", f"The model is in {model.path} on claim {model.claim_name}.")
    if not builder.status.completion_time and not builder.spec.suspend and (overdue := deadline.exceeded(builder)):
        failure = Failure(
            reason=overdue.reason, message=overdue.message, attempt=builder.status.attempt, time=builder.now
        )
        builder.set(last_failure=failure, completion_time=builder.now)
    if builder.status.completion_time and builder.status.last_failure:
        return "Failed", _failure_reason(builder.status, builder.status.last_failure)
    if builder.spec.suspend:
        return "Suspended", _SUSPENDED
    if awaited := builder.link.wait:  # A change to an upstream job triggers a reconcile.
        return "Pending", awaited if awaited.reason == upstream.WAITING else builder.blocked_by(awaited)
    if wait := _wait(builder):
        builder.holds_child = queues.reusable_child(builder) is not None
        return builder.starting_phase, wait
    if builder.seen.claim and needs_replacing(builder.cluster, builder.seen.claim):
        builder.actions.append(claims.discard(builder.seen.claim))
        builder.requeue_after(builder.settings.poll_seconds)
        replacing = Reason("ReplacingClaim", f"Claim {builder.job.claim_name} never had a volume, and is made again.")
        return "Pending", builder.blocked_by(builder.refusal or replacing)
    backend, blocker = _backend(builder), blockers.of_attempt(builder)
    if backend is None or blocker:
        builder.requeue_after(builder.settings.poll_seconds)
        return "Pending", builder.blocked_by(blocker or _NO_KUBEFLOW)
    return _start(builder, builder.spec, backend)


def backoff(ending: Ending, status: Status) -> timedelta:
    """Return the delay before a retry. Mostly it is none at first, then 10 seconds, 20, and so on up to 5 minutes."""
    if ending.reason == UnreachableError.reason and status.failures:
        return timedelta(seconds=_UNREACHABLE_SECONDS[min(status.failures, len(_UNREACHABLE_SECONDS)) - 1])
    if ending.reason == failure_policy.REJECTED:  # It is free, but the same node may get the next pod too.
        count, most = status.restarts_by_reason.get(ending.reason, 0), 40
    else:
        count, most = status.failures if ending.cause in failure_policy.COUNTED_AS_FAILURE else 0, 300
    return timedelta(seconds=0 if count < 2 else min(most, 10 * 2 ** min(count - 2, 5)))


def _backend(builder: DecisionBuilder) -> BackendName | None:
    """Choose the backend. Kueue no longer manages a PyTorchJob by default."""
    wanted = "job" if builder.cluster.backend == "auto" and builder.queue else builder.cluster.backend
    return next((name for name in BACKENDS if name in builder.seen.backends and wanted in ("auto", name)), None)


def _apply_spec_edit(builder: DecisionBuilder, spec: Spec) -> None:
    """Reset the parts of the status that an edit of the spec, or a new upstream model, has made untrue."""
    status, record = builder.status, builder.status.child
    # The record of an earlier release lacks what these hashes now cover, so they count only after an edit.
    edited = record if record and builder.is_outdated(record) else None
    moved = edited and (
        edited.claim_name != claim_name(builder.job, builder.cluster) or edited.volumes_hash != volumes_hash(spec)
    )
    is_edited = status.observed_generation != builder.seen.job.generation
    current = None if upstream.is_unresolved(spec) and not builder.link.export else run_id(spec)
    cause = f"A new model of job {spec.model.from_job}" if builder.has_new_upstream_model else "The edit"
    builder.set(upstream=builder.link.export)
    if builder.plain_run_id != (current or "") or (moved and (is_edited or status.phase != "Failed")):
        builder.forget_progress()
        builder.set(run_id=current, model=None, start_time=None, completion_time=None, failures=0)
        if status.start_time:
            named = f": {current}" if current else ""
            message = f"{cause} makes this another run{named}. Run {status.run_id} stays on its volume."
            builder.events.append(Event(Reason("NewRun", message)))
            deadline.reset(builder)
    elif status.model:
        if edited and edited.export_hash != export_hash(spec):
            builder.set(model=None, completion_time=None)
    elif status.phase == "Failed" and is_edited:
        builder.set(failures=0, completion_time=None)


def _failure_reason(status: Status, failure: Failure) -> Reason:
    ending = status.child.ending if status.child else None
    if failure.reason == deadline.EXCEEDED or (ending and ending.cause == "Fatal"):
        return Reason(failure.reason, failure.message)
    return Reason("TooManyFailures", f"The restarts that cluster.maxRestarts allows are used up. {failure.message}")


def _wait(builder: DecisionBuilder) -> Reason | None:
    record = builder.status.child
    ending = record.ending if record and not builder.is_outdated(record) else None  # An edit may be the cure.
    if ending and (due := ending.time + backoff(ending, builder.status)) > builder.now:
        builder.requeue_after((due - builder.now).total_seconds())
        return Reason("BackOff", f"Trying again at {due:%H:%M:%S} UTC. {ending.message}")
    if builder.live:
        builder.requeue_after(builder.settings.poll_seconds)
        return Reason("Stopping", f"Waiting for pod {builder.live[0].name} of an earlier attempt to stop.")
    return None


def _start(builder: DecisionBuilder, spec: Spec, backend: BackendName) -> PhaseAndReason:
    if builder.seen.claim is None:  # what was saved has gone with the last claim
        builder.forget_progress()
    attempt, last = builder.status.attempt + 1, queues.reusable_child(builder)
    if last:
        record = last.model_copy(update={"generation": None, "answered": False, "ending": None, "stopped": False})
    else:
        prepares = preparation.is_due(builder, spec)
        record = Child(
            name=builder.job.child_name(attempt),
            backend="job" if prepares else backend,
            nodes=1 if prepares else builder.cluster.nodes,
            claim_name=claim_name(builder.job, builder.cluster),
            spec_hash=spec_hash(spec),
            export_hash=export_hash(spec),
            volumes_hash=volumes_hash(spec),
            placement_hash=builder.placement_hash,
            prepares=prepares or None,
            queue=None if prepares else builder.queue,
        )
    builder.set(attempt=attempt, child=record, start_time=builder.status.start_time or builder.now)
    if last:
        builder.requeue_after(0.1)  # Its pods may be waiting already.
    else:
        builder.create(record)
    if record.queue and (not last or (builder.child and builder.child.queued)):
        return queues.waiting(builder, record)
    builder.events.append(Event(builder.starting(record)))
    return builder.starting_phase, builder.starting(record)
