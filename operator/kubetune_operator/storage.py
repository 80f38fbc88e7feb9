"""The claim that holds a job's runs."""

from collections.abc import Iterator

from kubetune_api.spec.cluster import ClusterSpec
from kubetune_operator.identity import MANAGED, Identity
from kubetune_operator.observation import Why
from kubetune_operator.resources import CLAIMS, Action, Create, Object, Patch, quantity


def claim_name(job: Identity, cluster: ClusterSpec) -> str:
    return cluster.storage.claim_name or job.claim_name


def is_going(claim: Object | None) -> bool:
    return claim is not None and "deletionTimestamp" in claim["metadata"]


def obstacle(job: Identity, cluster: ClusterSpec, claim: Object | None) -> Why | None:
    """Why the pods cannot use the claim. It need not be bound: some classes wait for the first pod."""
    storage, name = cluster.storage, claim_name(job, cluster)
    if claim is None:
        message = f"There is no claim {name}. Create it, or correct cluster.storage.claimName."
        return Why("ClaimNotFound", message) if storage.claim_name else None
    others = [owner for owner in _owners(claim) if owner["kind"] == job.reference["kind"] and owner["uid"] != job.uid]
    if is_going(claim) or (others and not storage.claim_name):
        return Why("ClaimDeleted", f"Claim {name} is being deleted.")
    if not storage.claim_name and not _is_ours(claim):
        message = f"Claim {name} was not made by kubetune. To use it, name it in cluster.storage.claimName."
        return Why("ClaimConflict", message)
    if storage.storage_class_name not in (None, claim["spec"].get("storageClassName")):
        message = f"Claim {name} exists with another class. Delete it, or correct cluster.storage.storageClassName."
        return Why("ClaimConflict", message)
    if storage.access_mode not in (None, *claim["spec"]["accessModes"]):
        message = f"Claim {name} exists with another access mode. Delete it, or correct cluster.storage.accessMode."
        return Why("ClaimConflict", message)
    if cluster.nodes > 1 and "ReadWriteMany" not in claim["spec"]["accessModes"]:
        message = f"Claim {name} is not ReadWriteMany. Name one that is in cluster.storage.claimName, or use one node."
        return Why("ClaimNotShared", message)
    return None


def provide(job: Identity, cluster: ClusterSpec, claim: Object | None) -> Iterator[Action]:
    """Make the job's own claim, or make it large enough."""
    storage, resources = cluster.storage, {"requests": {"storage": cluster.storage.size}}
    if storage.claim_name:
        return
    if claim is None:
        owners = [job.reference] if storage.delete_with_job else []
        # The default class of most clusters serves one node only.
        mode = storage.access_mode or ("ReadWriteMany" if cluster.nodes > 1 else "ReadWriteOnce")
        spec = {"accessModes": [mode], "resources": resources}
        if storage.storage_class_name:
            spec["storageClassName"] = storage.storage_class_name
        yield Create(
            CLAIMS, CLAIMS.new({"name": job.claim_name, "labels": MANAGED, "ownerReferences": owners}, spec=spec)
        )
    elif _can_grow(claim) and quantity(claim["spec"]["resources"]["requests"]["storage"]) < quantity(storage.size):
        yield Patch(CLAIMS, job.claim_name, {"spec": {"resources": resources}})


def follow_delete_with_job(job: Identity, cluster: ClusterSpec, claim: Object | None) -> Iterator[Action]:
    """The setting holds from the moment that it is changed, on a finished job too."""
    if claim is None or cluster.storage.claim_name or not _is_ours(claim):
        return
    others = [owner for owner in _owners(claim) if owner["uid"] != job.uid]
    if cluster.storage.delete_with_job != (others != _owners(claim)):
        owners = [*others, job.reference] if cluster.storage.delete_with_job else others
        yield Patch(CLAIMS, job.claim_name, {"metadata": {"ownerReferences": owners}})


def _can_grow(claim: Object) -> bool:
    """Kubernetes refuses to resize a claim that is not bound yet."""
    return bool(claim.get("status", {}).get("phase") != "Pending")


def _owners(claim: Object) -> list[Object]:
    return list(claim["metadata"].get("ownerReferences", ()))


def _is_ours(claim: Object) -> bool:
    return bool(MANAGED.items() <= claim["metadata"].get("labels", {}).items())
