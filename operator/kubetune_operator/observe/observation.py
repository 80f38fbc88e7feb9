"""What the operator observes of one job: Kubernetes' objects, cut down to what a decision needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Final, Self

from kubetune_api.claims import claim_name
from kubetune_api.defaults import Defaults
from kubetune_api.errors import InputError
from kubetune_api.identity import ATTEMPT_LABEL, Identity, Object
from kubetune_api.kueue import QUEUE_LABEL
from kubetune_api.manifest import parse_job
from kubetune_api.objects import Reason
from kubetune_api.records import Report, Result
from kubetune_api.spec import Spec
from kubetune_api.spec.cluster import ClusterSpec
from kubetune_api.status import BackendName, Status
from kubetune_operator.objects.backends import BACKENDS, Backend
from kubetune_operator.objects.backends.pod import CONTAINER
from kubetune_operator.objects.gates import GATE
from kubetune_operator.objects.resources import PODS, Delete
from kubetune_operator.observe import untrusted
from kubetune_operator.observe.kueue import Workload

INVALID: Final = "InvalidSpec"
"""The reason of a refusal that only an edit can heal."""

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_GATED = "ReadinessGatesNotReady"


@dataclass(frozen=True, kw_only=True)
class Job:
    identity: Identity
    generation: int
    spec: Spec | Reason
    """Or why it cannot be read, where the installed CRD accepts more than this operator does."""
    cluster: ClusterSpec
    """The spec's section over the administrator's defaults."""
    status: Status

    @classmethod
    def of(cls, job: Object, defaults: Defaults) -> Self:
        spec: Spec | Reason
        try:
            spec = parse_job(job | {"status": None}).spec
            cluster = defaults.under(spec.cluster, job["metadata"].get("labels"))
        except InputError as error:
            spec, cluster = Reason(INVALID, str(error)), ClusterSpec()
        status = Status.model_validate(job.get("status", {}))
        generation = job["metadata"]["generation"]
        return cls(identity=Identity.of(job), generation=generation, spec=spec, cluster=cluster, status=status)

    @property
    def from_job(self) -> str | None:
        return self.spec.model.from_job if isinstance(self.spec, Spec) else None

    @property
    def claim_name(self) -> str:
        """The claim that holds its model, or will."""
        return self.status.model.claim_name if self.status.model else claim_name(self.identity, self.cluster)


@dataclass(frozen=True, kw_only=True)
class ChildJob:
    """The PyTorchJob or Job of one attempt, or in a queue of several."""

    backend: BackendName
    name: str
    uid: str
    generation: int
    created: datetime
    attempt: int
    """The first that it served."""
    nodes: int
    completed: frozenset[int] = frozenset()
    """The nodes for which it will make no more pods."""
    has_status: bool = True
    """Whether its controller has seen it."""
    replaces_failed_pods: bool = False
    queue: str | None = None
    """Its LocalQueue, whether the operator or Kueue chose it."""
    queued: bool = False
    """Whether Kueue is holding it back, for the first time or again."""
    final: Reason | None = None
    """Its terminal condition, after which its controller starts no pod."""

    @classmethod
    def of(cls, backend: Backend, child: Object) -> Self:
        metadata = child["metadata"]
        final = next(
            (why for name, why in _conditions(child, "True").items() if name in backend.final_conditions), None
        )
        return cls(
            backend=backend.name,
            name=metadata["name"],
            uid=metadata["uid"],
            generation=metadata["generation"],
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            attempt=_attempt(child),
            completed=backend.completed(child),
            has_status=bool(child.get("status")),
            replaces_failed_pods=backend.replaces_failed_pods(child),
            queue=metadata["labels"].get(QUEUE_LABEL),
            nodes=backend.nodes(child),
            queued=backend.is_suspended(child) and final is None,
            final=final,
        )


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How a pod ended."""

    code: int | None
    """None if its container never ran."""
    why: Reason
    """The kubelet's reason."""
    result: Result | None = None
    """The trainer's termination message."""
    time: datetime | None = None
    in_phase: bool = True
    """Whether the pod's phase says so too, which takes the kubelet a moment longer."""


@dataclass(frozen=True, kw_only=True)
class Pod:
    name: str
    uid: str
    version: str
    """Its resourceVersion."""
    child: str | None
    """The name of its owner."""
    attempt: int
    node: int
    """Its node rank within the attempt."""
    gates: tuple[str, ...] = ()
    """Its scheduling gates."""
    node_name: str | None = None
    """The Kubernetes node to which it is bound."""
    address: str | None = None
    """Its IP address, while its trainer runs."""
    blocker: Reason | None = None
    """What keeps it from starting."""
    prepared: bool = False
    """Whether it has its volumes and its network."""
    unreachable: bool = False
    """Whether its node has stopped reporting."""
    exit: Exit | None = None
    deadline: datetime | None = None
    """If it has been deleted, the end of its grace period."""
    deleted_at: datetime | None = None
    disruption: Reason | None = None
    """Why Kubernetes is taking it away."""

    @property
    def gated(self) -> bool:
        """Whether it waits for the operator to give it to an attempt."""
        return GATE["name"] in self.gates

    def deletion(self, grace_seconds: int | None = None) -> Delete:
        """Return the action that deletes it, and not the pod that Kubeflow may since have made under its name."""
        return Delete(PODS, self.name, grace_seconds, only_if={"uid": self.uid})

    @classmethod
    def of(cls, pod: Object) -> Self:
        metadata, status = pod["metadata"], pod.get("status", {})
        state: Object = {c["name"]: c["state"] for c in status.get("containerStatuses", ())}.get(CONTAINER, {})
        index = next(filter(None, (metadata["labels"].get(backend.index_label) for backend in BACKENDS.values())), "")
        met, unmet = _conditions(pod, "True"), _conditions(pod, "False")
        blocker = unmet.get("PodScheduled")
        if (waiting := state.get("waiting")) and waiting.get("reason") not in _ORDINARY_WAITS:
            blocker = _why(waiting)
            if blocker.reason == "ErrImagePull":  # The kubelet gives the two names by turns.
                blocker = Reason("ImagePullBackOff", blocker.message)
        # The kubelet keeps the two in step. The node controller clears only the first, when the kubelet falls silent.
        unreachable = "Ready" in unmet and "ContainersReady" in met and unmet["Ready"].reason != _GATED
        deadline = _time(metadata.get("deletionTimestamp"))
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            version=metadata["resourceVersion"],
            child=next((owner["name"] for owner in metadata.get("ownerReferences", ())), None),
            attempt=_attempt(pod),
            gates=tuple(gate["name"] for gate in pod.get("spec", {}).get("schedulingGates", ())),
            node=_number(index),
            node_name=pod.get("spec", {}).get("nodeName"),
            address=status.get("podIP") if "running" in state else None,
            blocker=blocker,
            prepared="PodReadyToStartContainers" in met,
            unreachable=unreachable,
            exit=_exit(status, state.get("terminated")),
            deadline=deadline,
            deleted_at=deadline and deadline - timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0)),
            disruption=met.get("DisruptionTarget"),
        )


@dataclass(frozen=True, kw_only=True)
class Observation:
    job: Job
    backends: frozenset[BackendName]
    """Those that the cluster offers."""
    children: tuple[ChildJob, ...] = ()
    pods: tuple[Pod, ...] = ()
    departed: tuple[Pod, ...] = ()
    """Pods that have just gone, as they last were. These only sharpen the status: nothing depends on seeing them."""
    claim: Object | None = None
    other_claims: tuple[Object, ...] = ()
    """Those of cluster.volumes that exist."""
    upstreams: tuple[Job, ...] = ()
    """The job that model.fromJob names, the one that it names, and so on, until one is missing or comes again."""
    upstream_claim: Object | None = None
    """The claim of the first of them or, if that job is gone, the one that the status remembers."""
    queues: frozenset[str] | None = None
    """The namespace's LocalQueues, or None if there is no Kueue. They are not read while the job just runs."""
    workload: Workload | None = None
    """That of the latest child, while Kueue holds it."""
    warnings: Mapping[str, Reason] = field(default_factory=dict)
    """The latest warning event about a child, a pod or the claim, by its uid."""
    report: Report | None = None
    """Node 0's answer when polled for its progress."""
    refusal: Reason | None = None
    """Why the API server would not do what the last decision asked."""


def _exit(status: Object, terminated: Object | None) -> Exit | None:
    in_phase = status.get("phase") in ("Succeeded", "Failed")
    # The pod's own reason, such as Evicted, says more than its container's.
    if terminated:
        result = untrusted.result(terminated.get("message", ""))
        why = _why(status if "reason" in status else terminated)
        time = _time(terminated.get("finishedAt"))
        return Exit(code=terminated["exitCode"], why=why, result=result, time=time, in_phase=in_phase)
    return Exit(code=None, why=_why(status)) if in_phase else None


def _conditions(thing: Object, status: str) -> dict[str, Reason]:
    conditions = thing.get("status", {}).get("conditions") or ()
    return {condition["type"]: _why(condition) for condition in conditions if condition["status"] == status}


def _why(source: Object) -> Reason:
    return Reason(source.get("reason") or "Error", source.get("message", ""))


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _attempt(thing: Object) -> int:
    return _number(thing["metadata"]["labels"].get(ATTEMPT_LABEL, ""))


def _number(label: str) -> int:
    return int(label) if label.isdecimal() else -1
