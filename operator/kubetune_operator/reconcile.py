"""One pass over one job: observe, decide, apply."""

import logging
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from http import HTTPStatus

from kubetune_api.status import Status
from kubetune_operator import untrusted
from kubetune_operator.decide import Decision, Event, decide
from kubetune_operator.identity import Identity
from kubetune_operator.kube import ApiError, Kube
from kubetune_operator.metrics import Metrics
from kubetune_operator.observation import INVALID, Job, Why
from kubetune_operator.observer import Observer, Sight
from kubetune_operator.resources import EVENTS, FINETUNEJOBS, Action, Create, Delete, Key, Patch
from kubetune_operator.settings import Settings
from kubetune_operator.workqueue import News

log = logging.getLogger(__name__)

_REFUSALS: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: INVALID,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: INVALID,
    HTTPStatus.UNPROCESSABLE_ENTITY: INVALID,
    HTTPStatus.FORBIDDEN: "Forbidden",  # a quota, perhaps, so it is tried again
    HTTPStatus.NOT_FOUND: "NotFound",
    HTTPStatus.CONFLICT: "NameTaken",
    HTTPStatus.INTERNAL_SERVER_ERROR: "ServerError",  # as when an admission webhook does not answer
}


@dataclass(frozen=True)
class Reconciler:
    kube: Kube
    observer: Observer
    settings: Settings
    metrics: Metrics

    async def __call__(self, key: Key, news: News) -> float | None:
        """Returns the seconds until the job should be looked at again, or None if it is gone."""
        if (judged := await self._judge(key, news)) is None:
            self.metrics.forget(*key)
            return None
        sight, decision = judged
        sight = await self._record(sight, decision)
        job = sight.seen.job
        if refusal := await self._act(job.identity, decision.actions):
            log.warning("%s/%s: %r", *key, untrusted.message(refusal.message, job.cluster))
            decision = decide(replace(sight.seen, refusal=refusal), self.settings, _now())
            await self._record(sight, decision)
        elif any(isinstance(action, Delete) for action in decision.actions):
            return 0.1  # a child that is gone sends no word, and the next attempt may be waiting for that
        elif not decision.actions:
            self.observer.remember(key, sight)
        return decision.recheck_seconds

    async def _judge(self, key: Key, news: News) -> tuple[Sight, Decision] | None:
        """Anything but routine is decided from an exact sight, which shows what the last pass did."""
        sight = await self.observer.recall(key, unchanged=not news.woken)
        sight = sight or await self.observer.look(key, news.departed, exact=bool(news.departed))
        while sight:
            decision = decide(sight.seen, self.settings, _now())
            if sight.exact or decision.is_routine(sight.seen.job.status):
                return sight, decision
            sight = await self.observer.look(key, news.departed, exact=True)
        return None

    async def _record(self, sight: Sight, decision: Decision) -> Sight:
        """Write the status, if it has changed. A conflict ends the pass before it acts on what it misread."""
        job, stored = sight.seen.job, sight.stored
        if decision.status != job.status:
            stored = await self.kube.replace_status(FINETUNEJOBS, stored, decision.status.to_dict())
            for event in decision.events:
                await self._announce(job.identity, event)
        self._measure(job, decision.status)
        return replace(sight, stored=stored, seen=replace(sight.seen, job=replace(job, status=decision.status)))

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
                    case Delete(resource, name, grace_seconds):
                        await self.kube.delete(resource, job.namespace, name, grace_seconds)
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


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
