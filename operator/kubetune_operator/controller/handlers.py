"""The watches, through kopf. Each change enqueues the job that it concerns.

Only `kopf.on.event` is used. The other kinds of handler keep state on the object, and some add a finalizer, with
which deleting a job would hang while the operator is down.
"""

from typing import Any

import kopf

from kubetune_api.identity import NAME_ANNOTATION, UID_LABEL
from kubetune_api.objects import is_terminating
from kubetune_operator.controller.dependents import Dependents
from kubetune_operator.controller.warning_events import Warnings
from kubetune_operator.controller.workqueue import WorkQueue
from kubetune_operator.objects.resources import EVENTS, FINETUNEJOBS, PODS


def registry(queue: WorkQueue, warnings: Warnings) -> kopf.OperatorRegistry:
    handlers, dependents = kopf.OperatorRegistry(), Dependents()
    kopf.on.login(registry=handlers)(kopf.login_via_client)

    @kopf.on.event(FINETUNEJOBS.api_version, FINETUNEJOBS.plural, registry=handlers)
    async def job_changed(event: kopf.RawEvent, body: kopf.Body, **_: Any) -> None:
        is_our_own_write = body.status.get("observedGeneration") == body.metadata.get("generation")
        if event["type"] != "MODIFIED" or not is_our_own_write or "deletionTimestamp" in body.metadata:
            queue.enqueue((body.metadata["namespace"], body.metadata["name"]))
        for key in dependents.on_event(dict(event["object"]), is_deleted=event["type"] == "DELETED"):
            queue.enqueue(key)

    @kopf.on.event(PODS.api_version, PODS.plural, registry=handlers)
    async def pod_changed(event: kopf.RawEvent, body: kopf.Body, **_: Any) -> None:
        if not (name := body.metadata.annotations.get(NAME_ANNOTATION)):
            return
        key = (body.metadata["namespace"], name)
        if event["type"] == "DELETED":
            queue.enqueue(key, dict(event["object"]))
        elif body.status.get("phase") == "Pending" and not (
            is_terminating(dict(body)) or "schedulingGates" in body.spec
        ):
            queue.enqueue_low_priority(key)
        else:
            queue.enqueue(key)

    @kopf.on.event(EVENTS.api_version, EVENTS.plural, registry=handlers)
    async def warned(event: kopf.RawEvent, **_: Any) -> None:
        if event["type"] != "DELETED":
            for key in warnings.on_event(dict(event["object"])):
                queue.enqueue_low_priority(key)

    return handlers


def watch_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.watching.label_selectors[PODS.api_version, PODS.plural] = UID_LABEL
    # A selector cannot list the reasons that are wanted, so it leaves out the commonest of the rest.
    noise = ",".join(f"reason!={reason}" for reason in ("FailedScheduling", "BackOff", "Unhealthy"))
    settings.watching.field_selectors[EVENTS.api_version, EVENTS.plural] = f"type=Warning,source!=kubetune,{noise}"
    settings.watching.server_timeout = 600
    settings.watching.client_timeout = 660
    settings.networking.connect_timeout = 10
    settings.scanning.disabled = True  # it would need the right to watch every CRD
    settings.posting.enabled = False
    return settings
