"""Keeps an upload from binding a volume where the job cannot run.

Most classes make a volume in the zone, or on the node, of the first pod that mounts it.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from kubetune.cluster import kueue
from kubetune.cluster.binding import check_binding, waits_for_a_pod
from kubetune.cluster.kubectl import Kubectl
from kubetune.cluster.nodes import could_run, trainer_needs
from kubetune.cluster.screen import say
from kubetune.cluster.transfer_pod import Access, pending_state, pod_body
from kubetune_api.claims import is_placed_by_first_pod
from kubetune_api.errors import KubetuneError
from kubetune_api.identity import Object
from kubetune_api.kueue import QUEUE_LABEL, QUEUE_PRIORITY_LABEL
from kubetune_api.spec.cluster import GPU_RESOURCE

_MOST_NODES = 100
_SECONDS_BETWEEN_TRIES = 5


def placed(kubectl: Kubectl, jobs: Sequence[Access]) -> Access:
    """Return the access with which to upload for these jobs, which share one claim."""
    jobs = sorted(jobs, key=lambda access: -access.cluster.gpus_per_node)
    if not is_placed_by_first_pod(jobs[0].claim):
        return jobs[0]
    queued = [(access, kueue.queue_of(kubectl, access.cluster)) for access in jobs]
    demanding = [(access, queue) for access, queue in queued if queue or access.cluster.gpus_per_node]
    if not demanding or not waits_for_a_pod(kubectl, jobs[0].claim):
        return jobs[0]
    nodes, tolerations = kubectl.items_if_readable("nodes") or [], list[Object]()
    for access, queue in demanding if nodes else ():
        groups = kueue.flavors_of(kubectl, queue, trainer_needs(access.cluster)) if queue else []
        nodes = [node for node in nodes if could_run(node, access.cluster, groups)]
        tolerations += [one for group in groups for flavor in group for one in flavor.get("tolerations", ())]
    if not nodes:
        return _bound_by_a_pod_like_the_trainer(kubectl, *demanding[0])
    names = [node["metadata"]["name"] for node in nodes[:_MOST_NODES]]
    return replace(demanding[0][0], nodes=names, tolerations=tolerations)


def _bound_by_a_pod_like_the_trainer(kubectl: Kubectl, access: Access, queue: str | None) -> Access:
    """Leave the choice to the scheduler, the autoscaler and Kueue. That takes as long as the job itself would wait."""
    claim, gpus = access.claim["metadata"]["name"], access.cluster.gpus_per_node
    wanted = [f"a node with {gpus} x {GPU_RESOURCE}"] * bool(gpus) + [f"a turn in the queue {queue}"] * bool(queue)
    say(f"Waiting for {' and '.join(wanted)}, to put the volume of {claim} where the job can run. Ctrl-C gives up")
    pod = _create_when_quota_allows(kubectl, _like_the_trainer(access, queue))
    name, started, said = pod["metadata"]["name"], time.monotonic(), None
    try:
        while True:
            if (seen := kubectl.get("pod", name)) is None:
                raise KubetuneError(f"pod {name}, which was to place the volume, was deleted")
            (_, why), waited = pending_state(kubectl, seen), time.monotonic() - started
            if check_binding(kubectl, access.claim, why):
                break
            if waited > 3 and why != said:
                say(f"Waiting for pod {name}: {(said := why)}")
            time.sleep(min(2, 0.3 + waited / 10))
        seen = kubectl.get("pod", name) or seen  # Kueue may have added tolerations since.
    finally:
        kubectl.discard(pod)
    tolerations = [one for one in seen["spec"].get("tolerations", ()) if "tolerationSeconds" not in one]
    return replace(access, claim=kubectl.get("pvc", claim) or access.claim, tolerations=tolerations)


def _like_the_trainer(access: Access, queue: str | None) -> Object:
    """Build a pod that is scheduled as the trainer's is, and ends as soon as it starts.

    It mounts the claim writable, because a local volume gets its fsGroup only from the first pod that has it mounted.
    """
    cluster, body = access.cluster, pod_body(access, "pass", writable=True)
    resources = cluster.resources.to_dict()
    if cluster.gpus_per_node:
        resources["limits"][GPU_RESOURCE] = cluster.gpus_per_node
    body["spec"]["containers"][0]["resources"] = resources
    body["spec"]["terminationGracePeriodSeconds"] = 1
    body["spec"] |= cluster.model_dump(
        mode="json", include={"priority_class_name", "scheduler_name"}, exclude_none=True
    )
    body["metadata"]["generateName"] = "kubetune-place-"
    if queue:
        priority = cluster.queue_priority_class
        body["metadata"]["labels"] |= {QUEUE_LABEL: queue} | ({QUEUE_PRIORITY_LABEL: priority} if priority else {})
    return body


def _create_when_quota_allows(kubectl: Kubectl, body: Object) -> Object:
    said = None
    while True:
        try:
            return kubectl.create(body)
        except KubetuneError as error:
            if not (usage := str(error).partition("exceeded quota: ")[2]):
                raise type(error)(f"a pod with the job's cluster.resources cannot be created: {error}") from None
            if usage != said:
                say(f"Waiting for room in the quota {(said := usage)}")
        time.sleep(_SECONDS_BETWEEN_TRIES)
