"""A job's identity, and the names and labels that follow from it.

Every name is derived, so that doing something twice ends in a conflict and never in a second copy.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, Final, Self

from kubetune_api.base import leaves
from kubetune_api.inputs import defining_mounts
from kubetune_api.job import API_VERSION, KIND
from kubetune_api.spec import Spec
from kubetune_api.spec.cluster import WORKSPACE, Volume, VolumeMount

Object = dict[str, Any]
"""A Kubernetes object, as on the wire."""

MANAGED: Final = {"app.kubernetes.io/managed-by": "kubetune"}
UID_LABEL: Final = "kubetune.io/job-uid"
ATTEMPT_LABEL: Final = "kubetune.io/attempt"
NAME_LABEL: Final = "kubetune.io/job"
"""For people. A label is too short for the longest names, so the operator reads `NAME_ANNOTATION`."""
NAME_ANNOTATION: Final = "kubetune.io/job-name"

# A host name has 63 characters, of which the hash, the attempt and "-worker-999" may take 28.
_STEM_LENGTH = 35
_ACCESS_FIELDS = ("defaultMode", "mode", "optional", "readOnly", "sizeLimit")  # They change no content.
# With these a deployment tool would take a job's objects for its own and prune them, or a controller would act on them.
_NOT_INHERITED = re.compile(
    r"app\.kubernetes\.io/(instance|managed-by)|job-name|controller-uid|(.+\.)?"
    r"(argoproj\.io|fluxcd\.io|helm\.sh|k14s\.io|cattle\.io|configsync\.gke\.io|applyset\.kubernetes\.io"
    r"|kubetune\.io|kueue\.x-k8s\.io|batch\.kubernetes\.io|training\.kubeflow\.org)/.+"
)


@dataclass(frozen=True)
class Identity:
    namespace: str
    name: str
    uid: str
    own_labels: dict[str, str] = field(default_factory=dict)
    """Those on the FineTuneJob."""

    @classmethod
    def of(cls, job: Object) -> Self:
        metadata = job["metadata"]
        return cls(metadata["namespace"], metadata["name"], metadata["uid"], metadata.get("labels") or {})

    @property
    def stem(self) -> str:
        """A DNS-1035 label that starts the name of everything that belongs to this job and no later namesake."""
        readable = self.name.replace(".", "-") if self.name[0].isalpha() else f"job-{self.name.replace('.', '-')}"
        return f"{readable[:_STEM_LENGTH].rstrip('-')}-{digest(self.uid)[:5]}"

    @property
    def claim_name(self) -> str:
        """It does not depend on the uid, so a job that is deleted and applied again finds its runs."""
        name = self.name if len(self.name) <= 243 else f"{self.name[:232].rstrip('.-')}-{digest(self.name)}"
        return f"{name}-workspace"

    @property
    def reference(self) -> Object:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    @property
    def labels(self) -> dict[str, str]:
        return MANAGED | {NAME_LABEL: self.name[:63].rstrip(".-"), UID_LABEL: self.uid}

    @property
    def inherited_labels(self) -> dict[str, str]:
        """The job's own labels that its children, pods and claim get."""
        return {key: value for key, value in self.own_labels.items() if not _NOT_INHERITED.fullmatch(key)}

    def child_name(self, attempt: int) -> str:
        return f"{self.stem}-{attempt}"

    def run_dir(self, run_id: str) -> str:
        return f"{WORKSPACE}/{self.name}/{run_id}"

    def owner(self, spec: Spec) -> str:
        """Hash what tells this job's run directories from a namesake's on the same storage. It outlives the object."""
        return digest(f"{self.namespace} {volumes_hash(spec)}")

    def owned(self, name: str, labels: dict[str, str]) -> Object:
        """Build the metadata of an object that is deleted with the job."""
        return {"name": name, "labels": labels, "ownerReferences": [self.reference | {"controller": True}]}


def volumes_hash(spec: Spec) -> str | None:
    """Hash what is mounted where the job's inputs are read, if anything is."""
    return mounts_hash(defining_mounts(spec))


def mounts_hash(mounts: list[tuple[VolumeMount, Volume]]) -> str | None:
    mounted = {
        f"{mount.mount_path.rstrip('/')} {name}": value
        for mount, volume in mounts
        for name, value in leaves(volume.to_dict() | {"name": None, "subPath": mount.sub_path})
        if name.rpartition(".")[2] not in _ACCESS_FIELDS
    }
    return digest(json.dumps(mounted, sort_keys=True)) if mounted else None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
