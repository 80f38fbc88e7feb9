"""What the commands read from a stored FineTuneJob."""

from contextlib import suppress

from pydantic import ValidationError

from kubetune_api.defaults import Defaults
from kubetune_api.identity import Identity, Object
from kubetune_api.runid import run_id
from kubetune_api.spec import Spec
from kubetune_api.spec.cluster import ClusterSpec
from kubetune_api.status import Status
from kubetune_api.upstream import accepts, at_revision


def status_of(job: Object) -> Status:
    return Status.model_validate(job.get("status", {}))


def spec_of(job: Object) -> Spec | None:
    """Return the spec, unless it is one that the API server accepts and kubetune does not."""
    with suppress(ValidationError):
        return Spec.model_validate(job["spec"])
    return None


def cluster_of(job: Object, own: ClusterSpec | None = None) -> ClusterSpec:
    """Return the cluster section by which the job runs, or would run if its own were `own`."""
    own = own or ClusterSpec.model_validate(job["spec"].get("cluster", {}))
    return (status_of(job).defaults or Defaults()).under(own, job["metadata"].get("labels"))


def claim_of(job: Object) -> str:
    return str(job["spec"].get("cluster", {}).get("storage", {}).get("claimName") or Identity.of(job).claim_name)


def is_observed(job: Object) -> bool:
    """Return whether the status describes the present spec."""
    return bool(status_of(job).observed_generation >= job["metadata"]["generation"])


def is_active(job: Object) -> bool:
    """Return whether the job has pods, or may get them with no further edit."""
    return not is_observed(job) or status_of(job).phase not in ("Succeeded", "Failed", "Suspended")


def current_run_ids(job: Object) -> set[str]:
    """Return the run that the status names and, just after an edit, the one that it is about to name."""
    status, spec = status_of(job), None if is_observed(job) else spec_of(job)
    if spec and spec.model.from_job and status.upstream and accepts(spec, status.upstream.revision):
        spec = at_revision(spec, status.upstream.revision)
    return {name for name in (status.run_id, run_id(spec) if spec else None) if name}
