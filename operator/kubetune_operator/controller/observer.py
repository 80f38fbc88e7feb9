"""Reads the state of one job: from memory, from the API server's watch cache, or with a consistent read.

A consistent list may cost the API server a scan of the whole namespace, which a thousand jobs cannot each ask for every
few seconds. So a reconcile starts from memory or the cache, and reads consistently only before it acts.
"""

import asyncio
import time
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Final

import aiohttp

from kubetune_api.claims import claim_name
from kubetune_api.defaults import Defaults
from kubetune_api.identity import NAME_ANNOTATION, NAME_LABEL, UID_LABEL, Identity, Object
from kubetune_api.records import REPORT_PATH, TRAINER_PORT, Report
from kubetune_operator.controller.kube import Kube
from kubetune_operator.controller.warning_events import Warnings
from kubetune_operator.objects.backends import BACKENDS
from kubetune_operator.objects.resources import CLAIMS, FINETUNEJOBS, KUEUE, PODS, Key, Resource
from kubetune_operator.observe import untrusted
from kubetune_operator.observe.kueue import JOB_UID_LABEL, Workload
from kubetune_operator.observe.observation import ChildJob, Job, Observation, Pod

_MEMORY_SECONDS: Final = 120


@dataclass(frozen=True)
class ObservedState:
    stored: Object
    """The job as the API server has it. A status is written over this very version, or not at all."""
    seen: Observation
    exact: bool
    """Whether it shows every change that was made before it."""
    time: float


class Observer:
    def __init__(self, kube: Kube, http: aiohttp.ClientSession, warnings: Warnings, defaults: Defaults) -> None:
        self._kube, self._http, self._warnings, self._defaults = kube, http, warnings, defaults
        self._running: dict[Key, ObservedState] = {}

    def remember(self, key: Key, state: ObservedState) -> None:
        if state.seen.report:
            self._running[key] = state

    async def cached(self, key: Key, *, unchanged: bool) -> ObservedState | None:
        """Return a running job's last state with fresh progress, for no API call. It is given out only once."""
        state = self._running.pop(key, None)
        if state is None or not unchanged or time.monotonic() > state.time + _MEMORY_SECONDS:
            return None
        report = await self._report(state.seen.job, state.seen.pods)
        return replace(state, seen=replace(state.seen, report=report), exact=False) if report else None

    async def fetch(self, key: Key, departed: list[Object], *, exact: bool) -> ObservedState | None:
        """Read a job and its objects from the API server. Returns None if the job is gone."""
        namespace, name = key
        stored = await self._kube.get(FINETUNEJOBS, namespace, name)
        if stored is None or "deletionTimestamp" in stored["metadata"]:
            self._warnings.forget(key)
            return None
        job = Job.of(stored, self._defaults)
        selector = f"{UID_LABEL}={job.identity.uid}"
        is_new = job.status.attempt == 0  # An attempt is recorded before it is made, so there is nothing to miss.

        async def find(resource: Resource) -> list[Object] | None:
            return await self._kube.find(resource, namespace, selector, cached=is_new or not exact)

        found = {backend: await find(backend.resource) for backend in BACKENDS.values()}
        children = tuple(
            ChildJob.of(backend, child)
            for backend, listed in found.items()
            for child in listed or ()
            if "deletionTimestamp" not in child["metadata"]
        )
        # After the children, so that whatever a child's controller has reacted to is seen as well.
        pods = () if is_new else tuple(map(Pod.of, await find(PODS) or ()))
        claim = await self._kube.get(CLAIMS, namespace, claim_name(job.identity, job.cluster))
        uids = [child.uid for child in children] + [pod.uid for pod in pods]
        if claim:
            uids.append(claim["metadata"]["uid"])
        if is_new and claim:
            pods = await self._pods_of_deleted_job(job.identity)
        held = next((c for c in children if c.queued and job.status.child and c.name == job.status.child.name), None)
        just_runs = job.status.phase == "Running" and not (exact or held)
        queues, workload = (None, None) if just_runs else await self._kueue(namespace, held)
        names = [] if just_runs else sorted(filter(None, (volume.claim_name for volume in job.cluster.volumes)))
        other_claims = [await self._kube.get(CLAIMS, namespace, name) for name in names]
        upstreams, upstream_claim = await self._upstreams(job)
        seen = Observation(
            job=job,
            backends=frozenset(backend.name for backend, listed in found.items() if listed is not None),
            children=children,
            pods=pods,
            departed=tuple(
                Pod.of(pod) for pod in departed if pod["metadata"]["labels"].get(UID_LABEL) == job.identity.uid
            ),
            claim=claim,
            other_claims=tuple(filter(None, other_claims)),
            upstreams=upstreams,
            upstream_claim=upstream_claim,
            queues=queues,
            workload=workload,
            warnings=self._warnings.follow(job.identity, uids),
            report=await self._report(job, pods),
        )
        return ObservedState(stored, seen, exact or is_new, time.monotonic())

    async def _upstreams(self, job: Job) -> tuple[tuple[Job, ...], Object | None]:
        """Read the chain of jobs that model.fromJob leads to, and the claim that holds the first one's model."""
        namespace, chain = job.identity.namespace, [job]
        while (name := chain[-1].from_job) and all(name != other.identity.name for other in chain):
            if (stored := await self._kube.get(FINETUNEJOBS, namespace, name)) is None:
                break
            chain.append(Job.of(stored, self._defaults))
        holder = chain[1] if chain[1:] else job.status.upstream
        return tuple(chain[1:]), await self._kube.get(CLAIMS, namespace, holder.claim_name) if holder else None

    async def _kueue(self, namespace: str, held: ChildJob | None) -> tuple[frozenset[str] | None, Workload | None]:
        """Read the names of the LocalQueues, and the Workload of a child that Kueue holds."""
        for version in KUEUE:
            queues = await self._kube.find(Resource(version, "LocalQueue", "localqueues"), namespace, "", cached=True)
            if queues is not None:
                resource = Resource(version, "Workload", "workloads")
                found = held and await self._kube.find(resource, namespace, f"{JOB_UID_LABEL}={held.uid}", cached=True)
                return frozenset(q["metadata"]["name"] for q in queues), Workload.of(found[0]) if found else None
        return None, None

    async def _pods_of_deleted_job(self, job: Identity) -> tuple[Pod, ...]:
        """List the pods of a deleted job of this name. They may still be saving to the same run directory."""
        found = await self._kube.find(PODS, job.namespace, f"{NAME_LABEL}={job.labels[NAME_LABEL]}", cached=True) or ()
        return tuple(Pod.of(p) for p in found if p["metadata"].get("annotations", {}).get(NAME_ANNOTATION) == job.name)

    async def _report(self, job: Job, pods: tuple[Pod, ...]) -> Report | None:
        first = next((pod for pod in pods if (pod.attempt, pod.node) == (job.status.attempt, 0)), None)
        # The address of a pod on a lost node would only keep the reconcile waiting.
        return await ask(self._http, first.address) if first and first.address and not first.unreachable else None


async def ask(http: aiohttp.ClientSession, address: str, port: int = TRAINER_PORT) -> Report | None:
    """Poll a trainer for its progress. It may not be listening yet, and whatever does listen may answer anything."""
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
