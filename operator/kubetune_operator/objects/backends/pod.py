"""Builds the pod template that every backend runs."""

import json
import re
from typing import Final

from kubetune_api.environment import GPUS_VARIABLE, OWNER_VARIABLE
from kubetune_api.identity import ATTEMPT_LABEL, NAME_ANNOTATION, Object
from kubetune_api.job import BASE_DIR_ANNOTATION
from kubetune_api.kueue import QUEUE_LABEL, QUEUE_PRIORITY_LABEL
from kubetune_api.objects import GPU_TOLERATION, NO_SIDECAR, RESTRICTED_CONTAINER, restricted_pod
from kubetune_api.quantity import quantity
from kubetune_api.records import TRAINER_PORT
from kubetune_api.runid import run_id
from kubetune_api.spec.cluster import GPU_RESOURCE, WORKSPACE, ClusterSpec
from kubetune_api.upstream import RUN_ANNOTATION
from kubetune_operator.objects import gates
from kubetune_operator.objects.backends.base import Attempt
from kubetune_operator.objects.backends.volumes import (
    MANIFEST_ANNOTATION,
    MANIFEST_FILE,
    upstream_run_dir,
    volumes_and_mounts,
    writes_users_claim,
)
from kubetune_operator.objects.resources import FINETUNEJOBS
from kubetune_operator.objects.services import RENDEZVOUS_PORT

CONTAINER: Final = "pytorch"  # Kubeflow accepts no other name

_LOST_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_LOST_NODE_SECONDS = 10  # Kubernetes' default is 300, during which the other nodes' GPUs stand idle.
_ATTEMPT_VARIABLE = "KUBETUNE_ATTEMPT"
_PORTS = [
    {"name": "metrics", "containerPort": TRAINER_PORT},
    {"name": "pytorchjob-port", "containerPort": RENDEZVOUS_PORT},
]
_MOST_TO_PREPARE = {"cpu": "1", "memory": "2Gi", "ephemeral-storage": "10Gi"}
_WITH_IPC_LOCK = ["/usr/local/bin/python-ipc-lock", "-P", "-m", "kubetune_trainer.launcher.ipc_lock"]
_NETWORK_ANNOTATIONS = (  # Multus' and GKE's
    "k8s.v1.cni.cncf.io/networks",
    "networking.gke.io/default-interface",
    "networking.gke.io/interfaces",
)
_PASSED_ON = {
    "affinity",
    "image_pull_secrets",
    "node_selector",
    "priority_class_name",
    "runtime_class_name",
    "scheduler_name",
    "service_account_name",
    "termination_grace_period_seconds",
}
# What JSON allows in a string, and a YAML parser refuses or takes for a line break.
_NOT_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def pod_template(attempt: Attempt, *, first_host: str, index_label: str) -> Object:
    """Build the template. The pods rendezvous at `first_host`, and read their node rank from `index_label`."""
    cluster = attempt.cluster
    volumes, mounts = volumes_and_mounts(attempt)
    container = {
        "name": CONTAINER,
        "image": attempt.image,
        "envFrom": cluster.env_from,
        "volumeMounts": mounts,
        "securityContext": RESTRICTED_CONTAINER,
    } | (_preparing(attempt) if attempt.prepares else _training(attempt, first_host, index_label))
    spec = {
        **cluster.model_dump(mode="json", include=_PASSED_ON, exclude_none=True),
        "containers": [container],
        "volumes": volumes,
        "tolerations": _tolerations(cluster),
        "securityContext": restricted_pod(cluster, writes_users_claim=writes_users_claim(attempt, volumes)),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # As process 1, a trainer would lose a SIGTERM that came before it had installed its handler.
        "shareProcessNamespace": True,
    }
    if attempt.queue:
        spec["schedulingGates"] = [gates.GATE]
    # Kueue's labels go on the child. On a pod they would queue it a second time.
    own = {key: value for key, value in cluster.pod_labels.items() if key not in (QUEUE_LABEL, QUEUE_PRIORITY_LABEL)}
    annotations = {NAME_ANNOTATION: attempt.job.name, MANIFEST_ANNOTATION: _manifest(attempt)}
    labels = attempt.job.inherited_labels | NO_SIDECAR | own | attempt.labels
    return {"metadata": {"labels": labels, "annotations": _annotations(attempt) | annotations}, "spec": spec}


def _training(attempt: Attempt, first_host: str, index_label: str) -> Object:
    cluster, number = attempt.cluster, str(attempt.number)
    from_labels = {"PET_NODE_RANK": index_label}
    if attempt.queue:
        from_labels[_ATTEMPT_VARIABLE], number = ATTEMPT_LABEL, f"$({_ATTEMPT_VARIABLE})"
        first_host = gates.first_host(attempt.job, number)
    values = {
        GPUS_VARIABLE: str(cluster.gpus_per_node),
        "PET_NNODES": str(cluster.nodes),
        "PET_MASTER_ADDR": first_host if cluster.nodes > 1 else "127.0.0.1",
        "PET_MASTER_PORT": str(RENDEZVOUS_PORT),
    }
    if cpus := quantity(cluster.resources.limits.get("cpu", 0)):
        values["OMP_NUM_THREADS"] = str(max(1, int(cpus / cluster.processes)))
    labelled = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{label}']"}}}
        for name, label in from_labels.items()
    ]
    gpus = {GPU_RESOURCE: cluster.gpus_per_node} if cluster.gpus_per_node else {}
    container = {
        "command": [
            *_command(attempt, "run"),
            *("--processes", str(cluster.processes)),
            *("--attempt", f"{attempt.job.uid}.{number}"),
            *("--metrics-host", "0.0.0.0"),
        ],
        "env": [*labelled, *_env(attempt, values)],
        "ports": _PORTS,
        "resources": {"requests": cluster.resources.requests, "limits": cluster.resources.limits | gpus},
    }
    return _with_ipc_lock(container) if cluster.security_context.ipc_lock else container


def _with_ipc_lock(container: Object) -> Object:
    """Add the capability, and the program without which a user other than root would not have it."""
    context = RESTRICTED_CONTAINER | {"capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"]}}
    return container | {"command": [*_WITH_IPC_LOCK, *container["command"]], "securityContext": context}


def _preparing(attempt: Attempt) -> Object:
    """Build the container that prepares. It asks for little, so that it finds room while the GPUs are busy."""
    resources = attempt.cluster.resources
    asked = resources.limits | resources.requests
    requests = {name: min(asked[name], most, key=quantity) for name, most in _MOST_TO_PREPARE.items() if name in asked}
    limits = {name: value for name, value in resources.limits.items() if name in _MOST_TO_PREPARE}
    return {
        "command": _command(attempt, "prepare") + ["--no-download"] * (attempt.claim_name in attempt.unmounted),
        "env": _env(attempt, {"NVIDIA_VISIBLE_DEVICES": "void"}),
        "resources": {"requests": requests, "limits": limits},
    }


def _annotations(attempt: Attempt) -> dict[str, str]:
    """Return the job's own. A pod that prepares has none of the job's devices, and so cannot join their networks."""
    cluster = attempt.cluster
    has_devices = any("/" in name for name in cluster.resources.limits)
    left_out = _NETWORK_ANNOTATIONS if attempt.prepares and has_devices else ()
    return {key: value for key, value in cluster.pod_annotations.items() if key not in left_out}


def _command(attempt: Attempt, verb: str) -> list[str]:
    output = attempt.job.run_dir(run_id(attempt.spec))
    return ["kubetune", verb, str(MANIFEST_FILE), "--output", output, "--result-file", "/dev/termination-log"]


def _env(attempt: Attempt, more: dict[str, str]) -> list[Object]:
    values = {"HOME": "/tmp", "USER": "kubetune", "HF_HOME": f"{WORKSPACE}/.cache/huggingface"}
    values |= {OWNER_VARIABLE: attempt.job.owner(attempt.spec)} | more
    theirs = {variable.name for variable in attempt.cluster.env}
    ours = [{"name": name, "value": value} for name, value in values.items() if name not in theirs]
    return [*ours, *(variable.to_dict() for variable in attempt.cluster.env)]


def _tolerations(cluster: ClusterSpec) -> list[Object]:
    ours: list[Object] = [
        {"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS}
        for taint in _LOST_NODE_TAINTS
        if not any(theirs.key == taint and theirs.effect in (None, "NoExecute") for theirs in cluster.tolerations)
    ]
    if cluster.gpus_per_node:
        ours.append(GPU_TOLERATION)
    # Kubernetes goes by the first that matches, and a toleration of every taint would keep a pod on a dead node.
    return [*ours, *(toleration.to_dict() for toleration in cluster.tolerations)]


def _manifest(attempt: Attempt) -> str:
    """Serialise the job for `kubetune run`, with no defaults, so that an older trainer meets no unknown field."""
    spec = attempt.spec.model_dump(mode="json", exclude_defaults=True, exclude={"cluster", "suspend"})
    folders = {BASE_DIR_ANNOTATION: WORKSPACE, RUN_ANNOTATION: upstream_run_dir(attempt)}
    annotations = {key: folder for key, folder in folders.items() if folder}
    job = FINETUNEJOBS.new({"name": attempt.job.name, "annotations": annotations}, spec=spec)
    return _NOT_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(job, ensure_ascii=False))
