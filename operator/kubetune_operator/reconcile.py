"""One pass over one job: observe, decide, apply.

It reads from the API server and not from a cache, so it always sees what it has just done.
"""

import asyncio
import logging
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from http import HTTPStatus

import aiohttp

from kubetune_api.records import REPORT_PATH, TRAINER_PORT, Report
from kubetune_api.status import Status
from kubetune_operator import storage, untrusted
from kubetune_operator.backends import BACKENDS
from kubetune_operator.decide import INVALID, Decision, Event, decide
from kubetune_operator.identity import UID_LABEL, Identity
from kubetune_operator.kube import ApiError, Kube
from kubetune_operator.metrics import Metrics
from kubetune_operator.observation import Job, Observation, Pod, Why, Workload
from kubetune_operator.resources import CLAIMS, EVENTS, FINETUNEJOBS, PODS, Action, Create, Delete, Object, Patch
from kubetune_operator.settings import Settings

log = logging.getLogger(__name__)

_REFUSALS: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: INVALID,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: INVALID,
    HTTPStatus.UNPROCESSABLE_ENTITY: INVALID,
    HTTPStatus.FORBIDDEN: "Forbidden",  # a quota, perhaps, so it is tried again
    HTTPStatus.NOT_FOUND: "NotFound",
    HTTPStatus.CONFLICT: "NameTaken",
}


@dataclass(frozen=True)
class Reconciler:
    kube: Kube
    http: aiohttp.ClientSession
    settings: Settings
    metrics: Metrics

    async def __call__(self, namespace: str, name: str, departed: list[Object]) -> float | None:
        """Returns the seconds until the job should be looked at again, or None if it is gone."""
        current = await self.kube.get(FINETUNEJOBS, namespace, name)
        if current is None or "deletionTimestamp" in current["metadata"]:
            self.metrics.forget(namespace, name)
            return None
        seen = await self._observe(Job.of(current), departed)
        decision = decide(seen, self.settings, _now())
        current = await self._record(current, seen.job, decision)
        if refusal := await self._act(seen.job.identity, decision.actions):
            log.warning("%s/%s: %r", namespace, name, untrusted.message(refusal.message, seen.job.cluster))
            seen = replace(seen, job=replace(seen.job, status=decision.status), refusal=refusal)
            decision = decide(seen, self.settings, _now())
            await self._record(current, seen.job, decision)
        elif any(isinstance(action, Delete) for action in decision.actions):
            return 0.1  # a child that is gone sends no word, and the next attempt may be waiting for that
        return decision.recheck_seconds

    async def _observe(self, job: Job, departed: list[Object]) -> Observation:
        namespace, uid = job.identity.namespace, job.identity.uid
        selector = f"{UID_LABEL}={uid}"
        found = {b: await self.kube.find(b.resource, namespace, selector) for b in BACKENDS.values()}
        # After the children, so that whatever a child's controller has reacted to is seen as well.
        pods = tuple(map(Pod.of, await self.kube.find(PODS, namespace, selector) or ()))
        claim = await self.kube.get(CLAIMS, namespace, storage.claim_name(job.identity, job.cluster))
        first = next((pod for pod in pods if (pod.attempt, pod.node) == (job.status.attempt, 0)), None)
        return Observation(
            job=job,
            backends=frozenset(backend.name for backend, children in found.items() if children is not None),
            children=tuple(
                Workload.of(backend, child)
                for backend, children in found.items()
                for child in children or ()
                if "deletionTimestamp" not in child["metadata"]
            ),
            pods=pods,
            departed=tuple(Pod.of(pod) for pod in departed if pod["metadata"]["labels"].get(UID_LABEL) == uid),
            claim=claim,
            report=await ask(self.http, first.address) if first and first.address else None,
        )

    async def _record(self, current: Object, job: Job, decision: Decision) -> Object:
        """Write the status, if it has changed. A conflict ends the pass before it acts on what it misread."""
        if decision.status != job.status:
            current = await self.kube.replace_status(FINETUNEJOBS, current, decision.status.to_dict())
            for event in decision.events:
                await self._announce(job.identity, event)
        self._measure(job, decision.status)
        return current

    def _measure(self, job: Job, status: Status) -> None:
        self.metrics.remember(job.identity.namespace, job.identity.name, status)
        failure = status.last_failure
        recovered = (job.status.phase, status.phase) == ("Restarting", "Running")
        if recovered and failure and failure.attempt == status.attempt - 1:
            self.metrics.recovery.observe((datetime.now(UTC) - failure.time).total_seconds())

    async def _announce(self, job: Identity, event: Event) -> None:
        level = logging.WARNING if event.warning else logging.INFO
        log.log(level, "%s/%s: %s: %r", job.namespace, job.name, event.why.reason, event.why.message)
        body = EVENTS.new(
            {"generateName": f"{job.stem}-"},
            involvedObject=job.reference | {"namespace": job.namespace},
            type="Warning" if event.warning else "Normal",
            reason=event.why.reason,
            message=event.why.message,
            source={"component": "kubetune"},
            firstTimestamp=_now().isoformat(),
            lastTimestamp=_now().isoformat(),
            count=1,
        )
        try:
            await self.kube.create(EVENTS, job.namespace, body)
        except ApiError as error:  # the status says the same, and the job must not wait for an event
            log.warning("%s/%s: the event was not recorded: %s", job.namespace, job.name, error)

    async def _act(self, job: Identity, actions: tuple[Action, ...]) -> Why | None:
        """Do each in turn. Returns why something that an attempt needs was refused."""
        for action in actions:
            try:
                match action:
                    case Create():
                        await self._create(job.namespace, action)
                    case Patch(resource, name, changes):
                        await self.kube.patch(resource, job.namespace, name, changes)
                    case Delete(resource, name):
                        await self.kube.delete(resource, job.namespace, name)
            except ApiError as error:
                if isinstance(action, Delete) or error.status not in _REFUSALS:
                    raise
                return Why(_REFUSALS[error.status], f"The {action.resource.kind} was refused: {error}")
        return None

    async def _create(self, namespace: str, action: Create) -> None:
        metadata = action.body["metadata"]
        try:
            await self.kube.create(action.resource, namespace, action.body)
        except ApiError:
            # A quota answers before the check for a name that is taken, so look whatever the error was.
            existing = await self.kube.get(action.resource, namespace, metadata["name"])
            if existing is None or not metadata["labels"].items() <= existing["metadata"].get("labels", {}).items():
                raise


async def ask(http: aiohttp.ClientSession, address: str, port: int = TRAINER_PORT) -> Report | None:
    """A trainer's progress. It may not be listening yet, and whatever does listen may answer anything."""
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    content = b""
    try:
        async with asyncio.timeout(2), http.get(f"{url}{REPORT_PATH}", allow_redirects=False) as response:
            async for chunk in response.content.iter_any():
                if len(content := content + chunk) > untrusted.MAX_REPORT_BYTES:
                    return None
    except (aiohttp.ClientError, TimeoutError):
        return None
    return untrusted.report(content) if response.status == HTTPStatus.OK else None


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
