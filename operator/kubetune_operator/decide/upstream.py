"""The policy for model.fromJob: which export a job starts from, and what it waits for."""

from dataclasses import dataclass

from kubetune_api import upstream as names
from kubetune_api.objects import Reason, is_terminating
from kubetune_api.spec import Spec
from kubetune_api.status import Upstream
from kubetune_operator.decide import presentation
from kubetune_operator.observe.observation import Job, Observation


@dataclass(frozen=True)
class Link:
    export: Upstream | None = None
    """What the job's current run starts from."""
    wait: Reason | None = None
    """Why no attempt may start."""
    is_withdrawn: bool = False
    """Whether a running attempt must stop too: the upstream job may rewrite the export, and needs its claim back."""


def follow(seen: Observation) -> Link:
    job = seen.job
    if not isinstance(job.spec, Spec) or not (name := job.from_job):
        return Link()
    pinned, known = None if job.spec.model.revision == "main" else job.spec.model.revision, job.status.upstream
    if known and not (known.name == name and names.accepts(job.spec, known.revision)):
        known = None
    chain = [job.identity.name, *(other.identity.name for other in seen.upstreams)]
    if (last := (seen.upstreams or (job,))[-1].from_job) in chain:
        message = f"model.fromJob forms a cycle: {' -> '.join([*chain, last])}. Give one of these jobs a model.name."
        return Link(known, Reason(names.CYCLE, message), is_withdrawn=True)
    if not seen.upstreams:  # A job that is deleted leaves its claim, and the model on it.
        return Link(known, _claim_blocker(seen, known) if known else _not_found(name))
    parent = seen.upstreams[0]
    if pinned and names.run_of(pinned) != parent.status.run_id and parent.status.phase:
        earlier = known or Upstream(name=name, revision=pinned, claim_name=parent.claim_name)
        return Link(earlier, _claim_blocker(seen, earlier))
    if not (parent.status.phase == "Succeeded" and (model := parent.status.model) and parent.status.run_id):
        # The export is expected back while the job only checks it again, or has yet to be looked at.
        is_expected = known and (not parent.status.phase or _plain(known.revision) == _plain(parent.status.run_id))
        return Link(known if is_expected else None, _unshared(seen) or _awaited(seen.upstreams), is_withdrawn=True)
    if not model.path.endswith("/model"):
        message = f"Job {name} exported only an adapter, and model.fromJob needs its model. Set its export.merged."
        return Link(known, Reason(names.NO_MODEL, message), is_withdrawn=True)
    revision = names.revision_of(parent.status.run_id, parent.status.model_digest)
    # A job that began on a run whose digest the status no longer showed keeps its run id when that run returns.
    if pinned and (not names.is_unresolved(job.spec) or (known and known.revision == pinned)):
        revision = pinned
    export = Upstream(name=name, revision=revision, claim_name=model.claim_name)
    is_current = parent.status.observed_generation == parent.generation
    return Link(export, _claim_blocker(seen, export) if is_current else _awaited(seen.upstreams))


def _plain(revision: str | None) -> str:
    """Return the run id without the suffix of its directory, which a job reports only once it runs."""
    return names.run_of(revision or "").partition("-")[0]


def _not_found(name: str) -> Reason:
    return Reason(names.NOT_FOUND, f"The namespace has no FineTuneJob {name}. Apply it, or correct model.fromJob.")


def _awaited(chain: tuple[Job, ...]) -> Reason:
    """Say what the job waits for. Where the upstream job waits too, that is whatever holds up the whole chain."""
    start, job = f"Waiting for the model of job {chain[0].identity.name}", chain[0]
    for earlier in chain[1:]:
        if job.status.phase != "Pending" or earlier.status.phase == "Succeeded":
            break
        start, job = f"{start}, which waits for job {earlier.identity.name}", earlier
    why = presentation.ready(job.status.conditions)
    if why and job.status.observed_generation == job.generation:
        if job.status.phase == "Failed":
            advice = "This job starts when that one succeeds."
            return Reason(
                names.FAILED, f"{start}, which failed ({why.reason}): {why.message[:600].rstrip('.')}. {advice}"
            )
        if job.status.phase == "Suspended":
            return Reason(names.SUSPENDED, f"{start}, which is suspended.")
        if why.reason in (names.NOT_FOUND, names.NO_MODEL):
            return Reason(why.reason, f"{start}, which cannot start: {why.message}")
    return Reason(names.WAITING, f"{start}.")


def _claim_blocker(seen: Observation, export: Upstream) -> Reason | None:
    if seen.upstream_claim is None or is_terminating(seen.upstream_claim):
        message = f"Claim {export.claim_name}, which held the model of job {export.name}, was deleted."
        return Reason(names.NO_MODEL, f"{message} Apply that job anew, or correct model.fromJob.")
    return _unshared(seen)


def _unshared(seen: Observation) -> Reason | None:
    """Refuse a claim that the job's nodes cannot all mount. This is said before the upstream job has trained."""
    claim = seen.upstream_claim
    if seen.job.cluster.nodes == 1 or not claim or {"ReadWriteMany", "ReadOnlyMany"} & {*claim["spec"]["accessModes"]}:
        return None
    return Reason(
        "ClaimNotShared",
        f"Every node reads the model of job {seen.job.from_job} from claim {claim['metadata']['name']}, which is not "
        f"ReadWriteMany. Use one node, or give that job a claim with cluster.storage.accessMode: ReadWriteMany.",
    )
