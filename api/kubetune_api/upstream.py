"""model.fromJob: how a job names the export that it starts from.

Before anything runs, model.revision is set to that export's RUN_ID.DIGEST. So another upstream run, or other weights
under the same run id, make another run id here, and the same one on a laptop as in a cluster.
"""

from typing import Final

from kubetune_api.spec import Spec

RUN_ANNOTATION: Final = "kubetune.io/upstream-run"
"""The upstream job's run directory, as `kubetune run` sees it."""

WAITING: Final = "WaitingForUpstream"
NOT_FOUND: Final = "UpstreamNotFound"
SUSPENDED: Final = "UpstreamSuspended"
FAILED: Final = "UpstreamFailed"
CYCLE: Final = "UpstreamCycle"
NO_MODEL: Final = "UpstreamHasNoModel"


def revision_of(run_id: str, digest: str | None) -> str:
    """Name an export. One of release 0.1.0 has no digest."""
    return f"{run_id}.{digest}" if digest else run_id


def run_of(revision: str) -> str:
    return revision.partition(".")[0]


def is_unresolved(spec: Spec) -> bool:
    """Return whether the spec follows another job, and names at most a run of it. Its run id needs the digest too."""
    return bool(spec.model.from_job) and spec.model.revision == run_of(spec.model.revision)


def accepts(spec: Spec, revision: str) -> bool:
    """Return whether model.revision allows this export."""
    return spec.model.revision in ("main", run_of(revision), revision)


def at_revision(spec: Spec, revision: str) -> Spec:
    return spec.model_copy(update={"model": spec.model.model_copy(update={"revision": revision})})
