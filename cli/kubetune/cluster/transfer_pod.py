"""The pod through which a command reaches a volume. It lives for that command."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from kubetune.cluster import kueue
from kubetune.cluster.binding import check_binding
from kubetune.cluster.kubectl import Kubectl
from kubetune.cluster.nodes import REQUIRED, trainer_needs, trainer_tolerations
from kubetune.cluster.pod_resources import demanded_by_quota, least_resources
from kubetune.cluster.screen import say
from kubetune.cluster.volume import Volume
from kubetune_api.claims import is_bound, is_ours
from kubetune_api.errors import KubetuneError
from kubetune_api.identity import UID_LABEL, Identity, Object
from kubetune_api.objects import GPU_TOLERATION, NO_SIDECAR, RESTRICTED_CONTAINER, restricted_pod
from kubetune_api.spec.cluster import WORKSPACE, ClusterSpec

_SECONDS_TO_START = 900  # A trainer's image takes minutes to pull.
_SECONDS_TO_LIVE = 12 * 3600  # should the command be killed before it can delete its pod
_SECONDS_FOR_QUOTA = 15  # The pod of the step before may still be counted.
_BAD_IMAGE = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
_IDLE = (
    f"import signal, sys, time; signal.signal(signal.SIGTERM, lambda *_: sys.exit()); time.sleep({_SECONDS_TO_LIVE})"
)


@dataclass(frozen=True)
class Access:
    """A claim, and what a pod needs to mount it as the trainer does."""

    claim: Object
    cluster: ClusterSpec
    image: str
    job: Identity | None = None
    """A job that uses the claim, and so can own the pod."""
    nodes: Sequence[str] = ()
    """The only nodes that the pod may go to. Default: those that the cluster section allows."""
    tolerations: Sequence[Object] = ()
    """Those that Kueue adds to the trainer's."""
    beside: Sequence[str] = ()
    """Other claims that the trainer mounts. The pod only lists them, so that the scheduler puts all in one zone."""


@contextmanager
def mounted(kubectl: Kubectl, access: Access, *, writable: bool) -> Iterator[Volume]:
    if is_bound(access.claim) and "ReadWriteMany" not in access.claim["spec"]["accessModes"]:
        access = _near_its_volume(kubectl, access)
    body = pod_body(access, _IDLE, writable=writable)
    with ExitStack() as cleanup:
        if access.job is None:
            _give_an_owner(kubectl, body, cleanup)
        cleanup.callback(kubectl.discard, pod := _create_within_limits(kubectl, body))
        _wait_until_running(kubectl, name := pod["metadata"]["name"], access.claim)
        yield Volume(lambda *command: kubectl.streams("exec", "--stdin", name, "--container=files", "--", *command))


def pod_body(access: Access, program: str, *, writable: bool) -> Object:
    """Build a pod that mounts the claim, goes only where the trainer may go, and asks for no resources."""
    cluster, claim, job = access.cluster, access.claim, access.job
    container = {
        "name": "files",
        "image": access.image,
        "command": ["python", "-c", program],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "volumeMounts": [{"name": "workspace", "mountPath": WORKSPACE, "readOnly": not writable}],
        "securityContext": RESTRICTED_CONTAINER,
    }
    affinity = dict((cluster.affinity or {}).get("nodeAffinity") or {})
    if access.nodes:
        names = [{"key": "metadata.name", "operator": "In", "values": [node]} for node in access.nodes]
        affinity[REQUIRED] = {"nodeSelectorTerms": [{"matchFields": [name]} for name in names]}
    tolerations = [*trainer_tolerations(cluster), *access.tolerations]
    source = {"claimName": claim["metadata"]["name"], "readOnly": not writable}
    others = [
        {"name": f"beside-{index}", "persistentVolumeClaim": {"claimName": name, "readOnly": True}}
        for index, name in enumerate(access.beside if not is_bound(claim) else ())
    ]
    spec = {
        "containers": [container],
        "volumes": [{"name": "workspace", "persistentVolumeClaim": source}, *others],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": restricted_pod(cluster, writes_users_claim=writable and not is_ours(claim)),
        "imagePullSecrets": [secret.to_dict() for secret in cluster.image_pull_secrets],
        "nodeSelector": {} if access.nodes else cluster.node_selector,
        "affinity": {"nodeAffinity": affinity},
        "tolerations": [one for index, one in enumerate(tolerations) if one not in tolerations[:index]],
    }
    if cluster.runtime_class_name and "ReadWriteMany" not in claim["spec"]["accessModes"]:
        spec["runtimeClassName"] = cluster.runtime_class_name  # It may bring a selector and tolerations.
    metadata = {
        "generateName": "kubetune-files-",
        "labels": (job.inherited_labels if job else {}) | NO_SIDECAR,
        "ownerReferences": [job.reference] if job else [],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def pending_state(kubectl: Kubectl, pod: Object) -> tuple[str, str]:
    """Return the reason for which a pod does not run, and a message."""
    if held := kueue.why_held(kubectl, pod):
        return "SchedulingGated", held
    status = pod.get("status", {})
    states = [state for container in status.get("containerStatuses", ()) for state in container["state"].values()]
    states += [condition for condition in status.get("conditions", ()) if condition["status"] == "False"]
    state = next(iter(states), status)
    return state.get("reason", ""), (state.get("message") or state.get("reason") or "it has not started").rstrip(".")


def _near_its_volume(kubectl: Kubectl, access: Access) -> Access:
    """Go to the node that has the volume mounted, if one has, and tolerate what the trainers did where it lies."""
    name, nodes, tolerations = access.claim["metadata"]["name"], [], [*access.tolerations, GPU_TOLERATION]
    for pod in kubectl.items("pods"):
        spec = pod["spec"]
        if any(volume.get("persistentVolumeClaim", {}).get("claimName") == name for volume in spec.get("volumes", ())):
            if "nodeName" in spec and pod["status"]["phase"] in ("Pending", "Running"):
                nodes = [spec["nodeName"]]
            if UID_LABEL in pod["metadata"].get("labels", {}):
                tolerations += [one for one in spec.get("tolerations", ()) if "tolerationSeconds" not in one]
    if access.job and (queue := kueue.queue_of(kubectl, access.cluster)):
        groups = kueue.flavors_of(kubectl, queue, trainer_needs(access.cluster))
        tolerations += [one for group in groups for flavor in group for one in flavor.get("tolerations", ())]
    if nodes:
        access = replace(access, cluster=access.cluster.model_copy(update={"affinity": None}))
    return replace(access, nodes=nodes, tolerations=tolerations)


def _give_an_owner(kubectl: Kubectl, pod: Object, cleanup: ExitStack) -> None:
    """Create a Job that runs nothing, and in the end is deleted with the pod. A bare pod has no time to live."""
    spec = {
        "parallelism": 0,
        "completions": 1,
        "activeDeadlineSeconds": _SECONDS_TO_LIVE,
        "ttlSecondsAfterFinished": 0,
        "template": {"spec": pod["spec"]},
    }
    kind = {"apiVersion": "batch/v1", "kind": "Job"}
    try:
        owner = kubectl.create(kind | {"metadata": {"generateName": "kubetune-files-"}, "spec": spec})
    except KubetuneError as error:
        say(f"If this command is killed, delete its pod, kubetune-files-..., yourself. No Job can own it: {error}")
    else:
        cleanup.callback(kubectl.discard, owner)
        pod["metadata"]["ownerReferences"] = [kind | {key: owner["metadata"][key] for key in ("name", "uid")}]


def _create_within_limits(kubectl: Kubectl, body: Object) -> Object:
    limit_ranges, demanded = kubectl.items_if_readable("limitranges") or [], set[str]()
    deadline = time.monotonic() + _SECONDS_FOR_QUOTA
    while True:
        body["spec"]["containers"][0]["resources"] = least_resources(limit_ranges, demanded)
        try:
            return kubectl.create(body)
        except KubetuneError as error:
            if more := demanded_by_quota(str(error)) - demanded:
                demanded |= more
            elif "exceeded quota" in str(error) and time.monotonic() < deadline:
                time.sleep(1)
            else:
                raise type(error)(f"the pod that moves the files cannot be created: {error}") from None


def _wait_until_running(kubectl: Kubectl, name: str, claim: Object) -> None:
    started, said, is_placed = time.monotonic(), None, False
    while (pod := kubectl.get("pod", name)) and (phase := pod["status"]["phase"]) != "Running":
        (reason, why), waited = pending_state(kubectl, pod), time.monotonic() - started
        is_placed = is_placed or check_binding(kubectl, claim, why)
        if phase != "Pending" or reason in _BAD_IMAGE or waited > _SECONDS_TO_START:
            blames_image = reason in (*_BAD_IMAGE, "ErrImagePull", "StartError", "Error")
            advice = ". --image gives it another image" if blames_image else ""
            raise KubetuneError(f"pod {name}, which moves the files, cannot run: {why}{advice}")
        if waited > (3 if reason == "SchedulingGated" else 10) and why != said:
            say(f"Waiting for pod {name}: {(said := why)}")
        time.sleep(min(2, 0.3 + waited / 10))
    if pod is None:
        raise KubetuneError(f"pod {name}, which moves the files, was deleted")
