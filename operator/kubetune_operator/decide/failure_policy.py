"""The failure policy: classifies why an attempt is ending, and whether that counts against cluster.maxRestarts.

When one pod goes, the others follow: they lose their peer, or their controller deletes them. So each pod's exit is
classified, and the one of the highest priority is the root cause.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Final, get_args

from kubetune_api.errors import DiskFullError, ExitCode, GpuUnavailableError, NcclError, PeerLostError, StalledError
from kubetune_api.status import Cause, Child, Ending
from kubetune_operator.observe.observation import ChildJob, Exit, Pod

ABANDON_AFTER: Final = timedelta(seconds=15)
"""A pod that outlasts its grace period by this much is on a dead node. Should it come back, it finds itself fenced."""
COUNTED_AS_FAILURE: Final = ("Fault", "Symptom")
"""The causes that count against cluster.maxRestarts."""
REJECTED: Final = "PodRejected"

_SIGKILL, _SIGTERM = 137, 143
_SYMPTOMS = (PeerLostError.reason, NcclError.reason, StalledError.reason)  # each may be a dead node's doing
_FATAL = (ExitCode.BAD_INPUT, ExitCode.DIVERGED, ExitCode.BELOW_REQUIREMENT)
_TOLD_TO_STOP = (None, ExitCode.INTERRUPTED, _SIGKILL, _SIGTERM)
_REJECTIONS = re.compile(r"UnexpectedAdmissionError|OutOf\S+|NodeAffinity|NodeShutdown|\w+AffinityError")
_Evidence = tuple[Cause, str, str]


def is_live(pod: Pod, now: datetime) -> bool:
    """Whether the pod may still write to the run directory."""
    if pod.gated or pod.exit:
        return False
    return pod.deadline is None or (not pod.unreachable and now < pod.deadline + ABANDON_AFTER)


def exported(pod: Pod, run_dir: str) -> str | None:
    """Return the folder of the finished model, if this is node 0 and it reports one where it belongs."""
    result = pod.exit.result if pod.exit else None
    if pod.node != 0 or result is None or result.outcome != "Succeeded":
        return None
    for name in ("model", "adapter"):
        if result.exports.get(name) == f"{run_dir}/{name}":
            return result.exports[name]
    return None


def find_ending(
    record: Child, child: ChildJob | None, pods: Sequence[Pod], present: set[str], run_dir: str, now: datetime
) -> Ending | None:
    """Find why an attempt is ending, if it is. `pods` includes deleted ones; `present` has the uids of the rest."""
    known = record.ending
    evidence: list[_Evidence] = [(known.cause, known.reason, known.message)] if known else []
    # Among equals the first is told: an eviction before the deletion that it brings, and that before an exit 75.
    for pod in pods:
        if pod.unreachable and pod.deadline:
            evidence.append(("Disruption", "NodeLost", f"The node of pod {pod.name} stopped reporting."))
        elif pod.disruption:
            message = f"Pod {pod.name} was taken away: {pod.disruption.message}"
            evidence.append(("Disruption", pod.disruption.reason, message))
    hung = any(pod.exit and pod.exit.result and pod.exit.result.reason == StalledError.reason for pod in pods)
    if not known and not hung:  # later on, things are deleted because the attempt is ending
        evidence += _deletions(record, child, pods, present)
    elif known and known.reason == PeerLostError.reason and not hung:
        evidence += _deleted_pods(pods, known.time)
    for pod in sorted(pods, key=lambda pod: pod.node):
        evidence += _classify_pod(pod, run_dir, now)
    if child and child.final:
        evidence.append(("Symptom", "ChildEnded", f"{child.name} ended: {child.final.message}"))
    if not evidence:
        return None
    cause, reason, message = min(evidence, key=_priority)
    return Ending(cause=cause, reason=reason, message=message, time=known.time if known else now)


def _priority(evidence: _Evidence) -> tuple[int, bool]:
    """Return a sort key that is lowest for the root cause.

    A node that gave up on a hang, or met an error of NCCL, knows more than one that only saw it go. A dead node
    explains the deletion of its pod.
    """
    cause, reason, _ = evidence
    return get_args(Cause).index(cause), reason not in (StalledError.reason, NcclError.reason, "NodeLost")


def _classify_pod(pod: Pod, run_dir: str, now: datetime) -> Iterator[_Evidence]:
    ended, result = pod.exit, pod.exit.result if pod.exit else None
    if path := exported(pod, run_dir):
        yield "Finished", "Succeeded", f"The model is in {path}."
    elif ended and result and ended.code in _FATAL:
        where = f"Pod {pod.name} on node {pod.node_name}: " if result.reason == GpuUnavailableError.reason else ""
        yield "Fatal", result.reason, where + result.message
    elif ended and ended.code == ExitCode.DONE and pod.node != 0:
        pass  # node 0 exports alone
    elif pod.disruption:
        pass  # however it ended, that was not its fault
    elif ended:
        yield from _classify_exit(pod, ended)
    elif not (pod.gated or is_live(pod, now)):
        yield "Disruption", "NodeLost", f"Pod {pod.name} did not stop when told to, so its node is taken for dead."


def _classify_exit(pod: Pod, ended: Exit) -> Iterator[_Evidence]:
    result = ended.result
    if _REJECTIONS.fullmatch(ended.why.reason) or ended.why.message.startswith("Pod was rejected"):
        yield "Disruption", REJECTED, f"Node {pod.node_name} rejected pod {pod.name}: {ended.why.message}"
    elif ended.why.reason == "OOMKilled":
        advice = "Raise cluster.resources.limits.memory, or lower runtime.microBatchTokens."
        yield "Fault", "OOMKilled", f"Pod {pod.name} ran out of memory. {advice}"
    elif ended.why.reason == "Evicted":  # for a limit of its own: the node's troubles come as disruptions
        advice = "Raise cluster.resources.limits.ephemeral-storage, or the volume's sizeLimit."
        yield "Fault", "Evicted", f"Pod {pod.name}: {ended.why.message.rstrip('. ')}. {advice}"
    elif result and result.reason in _SYMPTOMS:
        yield "Symptom", result.reason, f"Pod {pod.name}: {result.message}"
    elif result and result.reason == DiskFullError.reason:
        advice = "Or, where its class can expand, raise cluster.storage.size or the size of your own claim."
        yield "Fault", result.reason, f"Pod {pod.name}: {result.message}. {advice}"
    elif result and result.outcome == "Failed":
        yield "Fault", result.reason, f"Pod {pod.name}: {result.message}"
    elif pod.deadline and ended.code in _TOLD_TO_STOP:
        pass  # it did as it was told
    elif ended.code in (ExitCode.INTERRUPTED, _SIGTERM):
        yield "Disruption", "Interrupted", f"Pod {pod.name} was told to stop."
    elif ended.why.reason in ("Unknown", "ContainerStatusUnknown"):
        yield "Disruption", "NodeLost", f"Pod {pod.name} was lost when its node restarted."
    elif ended.code == ExitCode.DONE:
        yield "Fault", "NoResult", f"Pod {pod.name} exited without reporting a finished export."
    elif ended.code is None or ended.why.reason != "Error":
        yield "Fault", ended.why.reason, f"Pod {pod.name}: {ended.why.message or ended.why.reason}"
    else:
        yield "Fault", "Crashed", f"Pod {pod.name} exited with status {ended.code} and no result: see its log."


def _deletions(record: Child, child: ChildJob | None, pods: Sequence[Pod], present: set[str]) -> Iterator[_Evidence]:
    if (record.uid or pods) and (child is None or record.uid not in (None, child.uid)):
        yield "Disruption", "ChildDeleted", f"{record.name} was deleted."
    yield from _deleted_pods(pods)
    # Kubeflow puts a new pod in the place of one that vanishes, but it cannot join the others.
    if not present.union(pod.uid for pod in pods if pod.deadline).issuperset(record.pod_uids):
        if _symptom_times(pods):  # It may as well have crashed, and been deleted for that.
            yield "Disruption", PeerLostError.reason, f"A pod of {record.name} was lost, and is gone with its log."
        else:
            yield "Disruption", "PodDeleted", f"A pod of {record.name} was deleted."


def _deleted_pods(pods: Sequence[Pod], *noticed: datetime) -> Iterator[_Evidence]:
    """Yield the deletions that came before any pod had missed its peers, earliest first. Later ones only follow."""
    missed = min((*_symptom_times(pods), *noticed), default=None)
    for deleted_at, pod in sorted(((pod.deleted_at, pod) for pod in pods if pod.deleted_at), key=lambda pair: pair[0]):
        # Times are whole seconds, and a controller takes longer than the rest of one to have a pod stopped.
        stopped_at = pod.exit.time if pod.exit and pod.exit.code in _TOLD_TO_STOP else None
        if missed is None or deleted_at < missed or (stopped_at and stopped_at <= missed):
            yield "Disruption", "PodDeleted", f"Pod {pod.name} was deleted."


def _symptom_times(pods: Sequence[Pod]) -> list[datetime]:
    exits = (pod.exit for pod in pods if pod.exit)
    return [ended.time for ended in exits if ended.time and ended.result and ended.result.reason in _SYMPTOMS]
