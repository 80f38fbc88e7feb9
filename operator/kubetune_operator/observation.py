"""What the operator sees of one job: Kubernetes' objects, cut down to what a decision needs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

from kubetune_api.errors import InputError
from kubetune_api.manifest import parse_job
from kubetune_api.records import Report, Result
from kubetune_api.spec import Spec
from kubetune_api.spec.cluster import ClusterSpec
from kubetune_api.status import BackendName, Status
from kubetune_operator import untrusted
from kubetune_operator.backends import BACKENDS, Backend
from kubetune_operator.backends.pod import CONTAINER
from kubetune_operator.identity import ATTEMPT_LABEL, Identity
from kubetune_operator.resources import Object

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Why:
    """Something to tell the user, as one word and as a sentence."""

    reason: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Job:
    identity: Identity
    generation: int
    spec: Spec | Why
    """Or why it cannot be read, where the installed CRD accepts more than this operator does."""
    status: Status

    @property
    def cluster(self) -> ClusterSpec:
        return self.spec.cluster if isinstance(self.spec, Spec) else ClusterSpec()

    @classmethod
    def of(cls, job: Object) -> Self:
        metadata = job["metadata"]
        spec: Spec | Why
        try:
            spec = parse_job(job | {"status": None}).spec
        except InputError as error:
            spec = Why("InvalidSpec", str(error))
        return cls(
            identity=Identity(metadata["namespace"], metadata["name"], metadata["uid"]),
            generation=metadata["generation"],
            spec=spec,
            status=Status.model_validate(job.get("status", {})),
        )


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A child: the PyTorchJob or Job of one attempt."""

    backend: BackendName
    name: str
    uid: str
    attempt: int
    final: Why | None = None
    """Its controller's last word, after which it starts no pod."""

    @classmethod
    def of(cls, backend: Backend, child: Object) -> Self:
        metadata = child["metadata"]
        final = next(
            (why for name, why in _conditions(child, "True").items() if name in backend.final_conditions), None
        )
        return cls(
            backend=backend.name, name=metadata["name"], uid=metadata["uid"], attempt=_attempt(child), final=final
        )


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How a pod ended."""

    code: int | None
    """None if its container never ran."""
    why: Why
    """In the kubelet's words."""
    result: Result | None = None
    """In the trainer's."""


@dataclass(frozen=True, kw_only=True)
class Pod:
    name: str
    uid: str
    attempt: int
    node: int
    """Its number within the attempt."""
    address: str | None = None
    """Its IP address, while its trainer runs."""
    obstacle: Why | None = None
    """What keeps it from starting."""
    exit: Exit | None = None
    deadline: datetime | None = None
    """If it has been deleted, the end of its grace period."""
    disruption: Why | None = None
    """Why Kubernetes is taking it away."""

    @classmethod
    def of(cls, pod: Object) -> Self:
        metadata, status = pod["metadata"], pod.get("status", {})
        state: Object = {c["name"]: c["state"] for c in status.get("containerStatuses", ())}.get(CONTAINER, {})
        index = next(filter(None, (metadata["labels"].get(backend.index_label) for backend in BACKENDS.values())), "")
        obstacle = _conditions(pod, "False").get("PodScheduled")
        if (waiting := state.get("waiting")) and waiting.get("reason") not in _ORDINARY_WAITS:
            obstacle = _why(waiting)
        deadline = metadata.get("deletionTimestamp")
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            attempt=_attempt(pod),
            node=_number(index),
            address=status.get("podIP") if "running" in state else None,
            obstacle=obstacle,
            exit=_exit(status, state.get("terminated")),
            deadline=datetime.fromisoformat(deadline) if deadline else None,
            disruption=_conditions(pod, "True").get("DisruptionTarget"),
        )


@dataclass(frozen=True, kw_only=True)
class Observation:
    job: Job
    backends: frozenset[BackendName]
    """Those that the cluster offers."""
    children: tuple[Workload, ...] = ()
    pods: tuple[Pod, ...] = ()
    departed: tuple[Pod, ...] = ()
    """Pods that have just gone, as they last were. These only sharpen the status: nothing depends on seeing them."""
    claim: Object | None = None
    report: Report | None = None
    """The first node's answer when asked for its progress."""
    refusal: Why | None = None
    """Why the API server would not do what the last decision asked."""


def _exit(status: Object, terminated: Object | None) -> Exit | None:
    # The pod's own reason, such as Evicted, says more than its container's.
    if terminated:
        result = untrusted.result(terminated.get("message", ""))
        why = _why(status if "reason" in status else terminated)
        return Exit(code=terminated["exitCode"], why=why, result=result)
    return Exit(code=None, why=_why(status)) if status.get("phase") in ("Succeeded", "Failed") else None


def _conditions(thing: Object, status: str) -> dict[str, Why]:
    conditions = thing.get("status", {}).get("conditions") or ()
    return {condition["type"]: _why(condition) for condition in conditions if condition["status"] == status}


def _why(source: Object) -> Why:
    return Why(source.get("reason") or "Error", source.get("message", ""))


def _attempt(thing: Object) -> int:
    return _number(thing["metadata"]["labels"].get(ATTEMPT_LABEL, ""))


def _number(label: str) -> int:
    return int(label) if label.isdecimal() else -1
