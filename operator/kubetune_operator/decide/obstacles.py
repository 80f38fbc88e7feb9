"""What keeps a job from starting, in Kubernetes' words and with what to do about it."""

import re
from collections.abc import Iterator
from typing import Any

from kubetune_api.status import Child
from kubetune_operator import storage
from kubetune_operator.decide.draft import Draft
from kubetune_operator.observation import INVALID, Pod, Why

_ADVICE = {
    "CreateContainerConfigError": "Create what is missing, or correct cluster.env and cluster.envFrom.",
    "FailedAttachVolume": "A ReadWriteOnce volume stays with a lost node until Kubernetes detaches it.",
    "FailedCreatePodSandBox": "The node cannot set up the pod's network or runtime: tell the cluster's administrator.",
    "FailedMount": "Create what is missing, or correct cluster.volumes.",
    "Forbidden": "The job starts by itself once the quota or policy allows it.",
    "ImagePullBackOff": "Check cluster.image and cluster.imagePullSecrets.",
    "InvalidImageName": "Correct cluster.image.",
    "NameTaken": "Delete the object that has this name: it is not this job's.",
    "NotFound": "The job starts by itself once what is missing is back.",
    "ProvisioningFailed": "Check cluster.storage.storageClassName. Several nodes need a class with ReadWriteMany.",
    "ServerError": "If it names a webhook, bring its controller back. For Kubeflow's, cluster.backend: job also works.",
    "Unschedulable": "Wait for room, or change cluster.gpusPerNode, .resources, .nodeSelector or .tolerations.",
}
# Each try has a pod of another name, which would make every one of them look like news.
_REFUSED_POD = re.compile(r'.*?Error creating: (?:pods? "[^"]*" is (forbidden|invalid): )?', re.IGNORECASE)


def to_starting(draft: Draft) -> Why | None:
    """Why no attempt should be made."""
    account = draft.cluster.service_account_name
    if account and account not in draft.settings.service_accounts:
        message = f"cluster.serviceAccountName: an administrator must add {account} to the chart's"
        return Why("ServiceAccountNotPermitted", f"{message} trainer.serviceAccounts.")
    if any(_looks_beyond(term, draft.job.namespace) for term in _pod_terms(draft.cluster.affinity)):
        # An anti-affinity there would keep another team's pods off this job's nodes.
        message = "cluster.affinity: a job may not refer to the pods of other namespaces."
        return Why("OtherNamespace", f"{message} Remove namespaces and namespaceSelector.")
    return storage.obstacle(draft.job, draft.cluster, draft.seen.claim)


def to_pods(draft: Draft, record: Child) -> Why | None:
    """Why the attempt's pods have not all started. A warning outlives its cause, so each counts only while it fits."""
    child = draft.child
    if child is None or child.queued:
        return None
    if len(draft.pods) < record.nodes and (warning := draft.seen.warnings.get(child.uid)):
        match = _REFUSED_POD.match(warning.message)
        words = warning.message[match.end() :] if match else warning.message
        reason = INVALID if match and match[1] == "invalid" else "Forbidden"
        return advised(Why(reason, f"The pods of {child.name} were refused: {words}"))
    for pod in draft.pods:
        if why := _to_pod(draft, pod):
            return advised(Why(why.reason, f"Pod {pod.name} cannot start: {why.message}"))
    return None


def advised(why: Why) -> Why:
    advice = _ADVICE.get(why.reason)
    return Why(why.reason, f"{why.message[:850].rstrip('. ')}. {advice}") if advice else why


def _to_pod(draft: Draft, pod: Pod) -> Why | None:
    claim, warnings = draft.seen.claim, draft.seen.warnings
    if pod.address or pod.exit:
        return None
    if claim and claim.get("status", {}).get("phase") == "Pending" and claim["metadata"]["uid"] in warnings:
        return warnings[claim["metadata"]["uid"]]
    return pod.obstacle or (None if pod.prepared else warnings.get(pod.uid))


def _looks_beyond(term: dict[str, Any], namespace: str) -> bool:
    return term.get("namespaceSelector") is not None or term.get("namespaces") not in (None, [], [namespace])


def _pod_terms(value: Any) -> Iterator[dict[str, Any]]:
    """Every pod affinity term, wherever it is nested."""
    if isinstance(value, dict) and "topologyKey" in value:
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _pod_terms(inner)
