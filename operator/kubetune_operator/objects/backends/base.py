"""The interface of a backend: it has Kubernetes run an attempt's pods, each of them once."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kubetune_api.identity import ATTEMPT_LABEL, Identity, Object
from kubetune_api.kueue import QUEUE_LABEL, QUEUE_PRIORITY_LABEL
from kubetune_api.spec import Spec
from kubetune_api.spec.cluster import ClusterSpec
from kubetune_api.status import BackendName, Upstream
from kubetune_operator.objects.resources import Create, Resource


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One start of a job's pods."""

    job: Identity
    number: int
    spec: Spec
    cluster: ClusterSpec
    """The spec's section over the administrator's defaults."""
    image: str
    claim_name: str
    upstream: Upstream | None = None
    """The export that model.fromJob stands for."""
    queue: str | None = None
    """With one, the child is created suspended, so that it does not jump the queue if Kueue is absent."""
    prepares: bool = False
    """Whether its one pod runs `kubetune prepare`, on a CPU."""
    unmounted: frozenset[str] = frozenset()
    """The claims in whose place that pod gets an empty folder."""

    @property
    def name(self) -> str:
        return self.job.child_name(self.number)

    @property
    def nodes(self) -> int:
        return 1 if self.prepares else self.cluster.nodes

    @property
    def labels(self) -> dict[str, str]:
        return self.job.labels | {ATTEMPT_LABEL: str(self.number)}

    @property
    def metadata(self) -> Object:
        labels = self.job.inherited_labels | self.labels
        if self.queue:
            labels[QUEUE_LABEL] = self.queue
        if self.cluster.queue_priority_class:
            labels[QUEUE_PRIORITY_LABEL] = self.cluster.queue_priority_class
        return self.job.owned(self.name, labels)


class Backend(ABC):
    name: ClassVar[BackendName]
    resource: ClassVar[Resource]
    index_label: ClassVar[str]
    """The label in which the child's controller numbers the pods."""
    final_conditions: ClassVar[frozenset[str]]
    """The child's conditions after which its controller starts no pod."""

    @abstractmethod
    def launch(self, attempt: Attempt) -> list[Create]:
        """Return the objects to create, with the child last."""

    @abstractmethod
    def nodes(self, child: Object) -> int:
        """Return how many pods the child runs."""

    @abstractmethod
    def is_suspended(self, child: Object) -> bool: ...

    def replaces_failed_pods(self, child: Object) -> bool:
        return False

    def completed(self, child: Object) -> frozenset[int]:
        """Return the nodes that have succeeded, and for which the child will never make another pod."""
        return frozenset()
