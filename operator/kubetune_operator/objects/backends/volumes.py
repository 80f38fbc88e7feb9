"""The volumes of a job's pods."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Final

from kubetune_api.identity import Object
from kubetune_api.inputs import input_mounts
from kubetune_api.spec.cluster import WORKSPACE, Volume, VolumeMount
from kubetune_api.upstream import run_of
from kubetune_operator.objects.backends.base import Attempt

MANIFEST_ANNOTATION: Final = "kubetune.io/manifest"
MANIFEST_FILE: Final = PurePosixPath("/etc/kubetune/job.json")

_UPSTREAM = "/mnt/kubetune-upstream"
_CLAIM = "persistentVolumeClaim"


def volumes_and_mounts(attempt: Attempt) -> tuple[list[Object], list[Object]]:
    ours = _operators(attempt)
    volumes = [*ours.values(), *_users(attempt)]
    mounts: list[Object] = [{"name": volume["name"], "mountPath": path} for path, volume in ours.items()]
    of_the_node = {volume.name for volume in attempt.cluster.volumes if volume.host_path}
    for mount in attempt.cluster.volume_mounts:
        mounts.append(mount.to_dict() | {"readOnly": mount.read_only or mount.name in of_the_node})
    return [{"name": v["name"], "emptyDir": {}} if _is_left_out(attempt, v) else v for v in volumes], mounts


def writes_users_claim(attempt: Attempt, volumes: list[Object]) -> bool:
    own = None if attempt.cluster.storage.claim_name else attempt.claim_name
    return any(_claim_of(v) not in (None, own) and not v[_CLAIM].get("readOnly") for v in volumes)


def upstream_run_dir(attempt: Attempt) -> str | None:
    """Return where the pods see the run whose export model.fromJob names."""
    if not (export := attempt.upstream):
        return None
    return (
        f"{WORKSPACE if export.claim_name == attempt.claim_name else _UPSTREAM}/{export.name}/{run_of(export.revision)}"
    )


def _operators(attempt: Attempt) -> dict[str, Object]:
    """Build the operator's volumes, by mount path."""
    # In a file, unlike in an argument or a variable, Kubernetes does not expand $(NAME).
    manifest = {"path": MANIFEST_FILE.name, "fieldRef": {"fieldPath": f"metadata.annotations['{MANIFEST_ANNOTATION}']"}}
    volumes: dict[str, Object] = {
        WORKSPACE: {"name": "kubetune-workspace", _CLAIM: {"claimName": attempt.claim_name}},
        str(MANIFEST_FILE.parent): {"name": "kubetune-manifest", "downwardAPI": {"items": [manifest]}},
    }
    if attempt.upstream and (claim := attempt.upstream.claim_name) != attempt.claim_name:
        volumes[_UPSTREAM] = {"name": "kubetune-upstream", _CLAIM: {"claimName": claim, "readOnly": True}}
    if all(mount.mount_path.rstrip("/") != "/dev/shm" for mount in attempt.cluster.volume_mounts):
        # NCCL dies in the default 64 MiB. This one may grow to the pod's memory limit.
        volumes["/dev/shm"] = {"name": "kubetune-shm", "emptyDir": {"medium": "Memory"}}
    return volumes


def _users(attempt: Attempt) -> Iterator[Object]:
    """Yield the job's own volumes. A claim that is only read is made read-only, which keeps the fsGroup off it."""
    for volume in attempt.cluster.volumes:
        body = volume.to_dict()
        if _CLAIM in body and _is_only_read(attempt, volume):
            body[_CLAIM] = {"readOnly": True} | body[_CLAIM]
        if volume.host_path:  # With no type, the runtime would make a missing folder on the node.
            body["hostPath"]["type"] = "Directory"
        yield body


def _is_left_out(attempt: Attempt, volume: Object) -> bool:
    """Return whether an empty folder takes its place. A pod that prepares has no huge pages, and runs on any node."""
    if attempt.prepares and "hostPath" in volume:
        return all(mount.name != volume["name"] for mount in _input_mounts(attempt))
    if attempt.prepares and str(volume.get("emptyDir", {}).get("medium")).startswith("HugePages"):
        return True
    return _claim_of(volume) in attempt.unmounted


def _input_mounts(attempt: Attempt) -> list[VolumeMount]:
    return [mount for mount, _ in input_mounts(attempt.spec.model_copy(update={"cluster": attempt.cluster}))]


def _is_only_read(attempt: Attempt, volume: Volume) -> bool:
    """Return whether each mount is read-only, or holds inputs and nothing that the trainer is told to write."""
    inputs = _input_mounts(attempt)
    written = [WORKSPACE, *(variable.value for variable in attempt.cluster.env if variable.value)]

    def is_written(mount: VolumeMount) -> bool:
        place = PurePosixPath(mount.mount_path)
        return place.is_relative_to(WORKSPACE) or any(PurePosixPath(path).is_relative_to(place) for path in written)

    mounts = [mount for mount in attempt.cluster.volume_mounts if mount.name == volume.name]
    return all(mount.read_only or (mount in inputs and not is_written(mount)) for mount in mounts)


def _claim_of(volume: Object) -> str | None:
    return str(volume[_CLAIM].get("claimName")) if _CLAIM in volume else None
