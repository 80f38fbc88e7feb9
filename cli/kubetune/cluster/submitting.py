"""`kubetune submit`. The files go first, and the jobs are applied only when they are all there."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from kubetune.cluster.jobs import claim_of, cluster_of, is_active, is_observed, status_of
from kubetune.cluster.kubectl import JOBS, Kubectl
from kubetune.cluster.local_files import LocalFiles, find_local_files
from kubetune.cluster.placement import placed
from kubetune.cluster.screen import say
from kubetune.cluster.transfer_pod import Access, mounted
from kubetune_api.claims import (
    ACCESS_ANNOTATION,
    access,
    claim_blocker,
    claim_name,
    is_placed_by_first_pod,
    needs_replacing,
    new_claim,
)
from kubetune_api.errors import InputError, KubetuneError
from kubetune_api.identity import Identity, Object, digest
from kubetune_api.inputs import defining_mounts
from kubetune_api.job import BASE_DIR_ANNOTATION, KIND
from kubetune_api.manifest import manifest_of, read_documents
from kubetune_api.overrides import apply_override
from kubetune_api.runid import run_id
from kubetune_api.spec import Spec
from kubetune_api.spec.cluster import ClusterSpec
from kubetune_api.upstream import is_unresolved

_SECONDS_FOR_THE_OPERATOR = 60


@dataclass
class _Job:
    name: str
    body: Object
    spec: Spec
    local: LocalFiles
    before: Object | None = None
    """As it was stored before the command."""
    accepted: Object = field(default_factory=dict)
    """As the API server would store it."""
    is_held: bool = False
    """Whether the command has suspended it, to change its claim."""

    @property
    def suspended(self) -> Object:
        return self.body | {"spec": self.body["spec"] | {"suspend": True}}


class Submission:
    def __init__(self, kubectl: Kubectl, path: Path, overrides: Sequence[str], include: Sequence[str]) -> None:
        bodies, self._others = read_documents(path, overrides)
        self._jobs: list[_Job] = []
        hashed: dict[Path, tuple[int, str]] = {}
        for number, body in enumerate(bodies, 1):
            try:
                self._jobs.append(_read_job(path, body, self._others, include, hashed))
            except InputError as error:
                raise InputError(f"job {number} of {len(bodies)}: {error}" if bodies[1:] else str(error)) from None
        self.names = [job.name for job in self._jobs]
        name, count = Counter(self.names).most_common(1)[0]
        if count > 1:
            raise InputError(f"{path}: {count} {KIND}s are named {name}. Give each a name of its own")
        self._jobs = _upstream_first(path, self._jobs)
        namespaces = {body["metadata"].get("namespace") or kubectl.namespace for body in bodies}
        if len(namespaces) > 1:
            raise InputError(f"{path}: its {KIND}s must all be of one namespace")
        self.kubectl = replace(kubectl, namespace=kubectl.namespace or namespaces.pop())

    def send(self, image: str | None) -> None:
        """Upload and apply. If that fails, whatever it created is deleted, and what existed is as it was."""
        with ExitStack() as undo:
            # Not even a dry run is possible in a namespace that is yet to be made.
            self._create_others([other for other in self._others if other.get("kind") == "Namespace"], undo)
            by_claim: dict[str, list[_Job]] = {}
            for job in self._jobs:
                job.before = self.kubectl.get(JOBS, job.name)
                job.accepted = self.kubectl.apply(job.body, "--dry-run=server")
                by_claim.setdefault(claim_name(Identity.of(job.accepted), job.spec.cluster), []).append(job)
            self._create_others([other for other in self._others if other.get("kind") != "Namespace"], undo)
            for claim, jobs in by_claim.items():
                self._check_absent_files(claim, jobs)
            uploading = {claim: jobs for claim, jobs in by_claim.items() if any(job.local.uploads for job in jobs)}
            for job in self._jobs:
                if job.before is None and (uploading or len(self._jobs) > 1):
                    self._create_placeholder(job, undo)
            for claim, jobs in uploading.items():
                self._upload(claim, jobs, image, undo)
            for other in self._others:
                self.kubectl.apply(other)
            for job in self._jobs:
                self._apply(job, undo)
            undo.pop_all()
        for job in self._jobs:
            waits = is_unresolved(job.spec) and f"It starts from the model of {job.spec.model.from_job}"
            say(f"{job.name} is applied. {waits or f'Run id: {run_id(job.spec)}'}")

    def _create_others(self, others: list[Object], undo: ExitStack) -> None:
        for other in others:
            if self.kubectl.run("get", "--filename=-", "--ignore-not-found", "--output=name", body=other):
                self.kubectl.apply(other, "--dry-run=server")
            else:  # The upload may need it, if it is the claim or the image's pull secret.
                undo.callback(self.kubectl.discard, self.kubectl.apply(other))

    def _check_absent_files(self, claim: str, jobs: list[_Job]) -> None:
        absent = [(job, name, path) for job in jobs for name, path in job.local.absent.items()]
        has_claim = bool(absent and self.kubectl.get("pvc", claim))
        for job, name, path in absent:
            where = f"{job.name}: {name}" if len(self._jobs) > 1 else name
            if not has_claim:
                raise InputError(f"{where}: there is no file {path}, here or on a volume")
            say(f"{where}: there is no file {path} here, so it must be on the volume already")

    def _create_placeholder(self, job: _Job, undo: ExitStack) -> None:
        """Create the suspended job that stands until all is ready. Deleting it must not delete a claim."""
        placeholder = deepcopy(job.suspended)
        apply_override(placeholder, "cluster.storage.deleteWithJob=false")
        created = self.kubectl.apply(placeholder)

        def delete() -> None:
            with suppress(KubetuneError):
                if self.kubectl.job(job.name)["spec"]["cluster"].get("storage", {}).get("deleteWithJob"):
                    self.kubectl.patch_job(job.name, {"cluster": {"storage": {"deleteWithJob": False}}})
                    self._seen_by_the_operator(job)
                self.kubectl.discard(created)

        undo.callback(delete)

    def _upload(self, name: str, jobs: list[_Job], image: str | None, undo: ExitStack) -> None:
        """Upload the files of the jobs that share a claim."""
        users = self._users(name, jobs, image, undo)
        if is_placed_by_first_pod(users[0].claim):
            beside = sorted({claim for job in jobs for claim in self._upstream_claims(job, image, undo)} - {name})
            users = [replace(user, beside=beside) for user in users]
        uploads = {folder: upload for job in jobs for folder, upload in job.local.uploads.items()}
        with mounted(self.kubectl, placed(self.kubectl, users), writable=True) as volume:
            for folder, upload in uploads.items():
                volume.upload_folder(folder, upload.files, upload.listing)

    def _upstream_claims(self, job: _Job, image: str | None, undo: ExitStack) -> Iterator[str]:
        """Yield the claims of the jobs that model.fromJob leads to, making those of the file's own jobs."""
        if parent := next((other for other in self._jobs if other.name == job.spec.model.from_job), None):
            yield (name := claim_of(parent.accepted))
            self._users(name, [parent], image, undo)
            yield from self._upstream_claims(parent, image, undo)
        elif job.spec.model.from_job and (stored := self.kubectl.get(JOBS, job.spec.model.from_job)):
            yield from [claim_of(stored)] if self.kubectl.get("pvc", claim_of(stored)) else []

    def _users(self, name: str, jobs: list[_Job], image: str | None, undo: ExitStack) -> list[Access]:
        """Make the claim of these jobs if it is due, and return how each of them mounts it."""
        claim, users = self.kubectl.get("pvc", name), []
        for job in sorted(jobs, key=lambda job: bool(job.spec.cluster.storage.claim_name)):  # Its own job makes it.
            stored = self._seen_by_the_operator(job)
            identity = replace(Identity.of(stored), own_labels=Identity.of(job.accepted).own_labels)
            cluster = cluster_of(job.accepted | {"status": stored["status"]}, job.spec.cluster)
            if not (trainers := cluster.image or status_of(stored).image or image):
                raise KubetuneError("the job's status names no image. Check that the operator runs, or give --image")
            if not cluster.storage.claim_name and (claim is None or needs_replacing(cluster, claim)):
                self._hold(job, undo)
                claim = self._own_claim(identity, cluster, trainers, undo)
            if blocker := claim_blocker(identity, cluster, job.spec.cluster.storage, claim):
                raise InputError(f"{job.name}: {blocker.message}" if len(self._jobs) > 1 else blocker.message)
            assert claim
            users.append(Access(claim, cluster, image or trainers, identity))
        return users

    def _hold(self, job: _Job, undo: ExitStack) -> None:
        """Suspend a job that is under way, or the operator would make its claim again from the old spec.

        Its pods must be gone too, or one of them would be the new claim's first consumer.
        """
        if job.before is None or not is_active(self.kubectl.job(job.name)):
            return

        def resume() -> None:
            try:
                self.kubectl.patch_job(job.name, {"suspend": False})
            except KubetuneError as error:
                say(f"{job.name} is left suspended: {error}")

        if not job.before["spec"].get("suspend"):
            undo.callback(resume)
            self.kubectl.patch_job(job.name, {"suspend": True})
            job.is_held = True
        deadline = time.monotonic() + _SECONDS_FOR_THE_OPERATOR
        while is_active(self._seen_by_the_operator(job)):
            if time.monotonic() > deadline:
                raise KubetuneError(f"{job.name} still has pods, so its claim cannot be made anew. Try again")
            time.sleep(0.3)

    def _own_claim(self, job: Identity, cluster: ClusterSpec, image: str, undo: ExitStack) -> Object:
        """Make the job's claim, in place of one that never had a volume. One that has bound meanwhile stays."""
        deadline, path = time.monotonic() + _SECONDS_FOR_THE_OPERATOR, f"/api/v1/namespaces/{job.namespace}"
        deleted, cause = None, "it is still being deleted"
        while claim := self.kubectl.get("pvc", job.claim_name):
            if needs_replacing(cluster, claim):
                options = {"preconditions": {key: claim["metadata"][key] for key in ("uid", "resourceVersion")}}
                try:
                    raw = f"--raw={path}/persistentvolumeclaims/{job.claim_name}"
                    self.kubectl.run("delete", raw, "--filename=-", body=options)
                    say(f"Replacing claim {job.claim_name}, which never had a volume")
                    deleted = claim["metadata"]["uid"]
                except KubetuneError as error:
                    if not any(code in (cause := str(error)) for code in ("(Conflict)", "(NotFound)")):
                        raise
            elif claim["metadata"]["uid"] != deleted:
                return claim
            if time.monotonic() > deadline:
                raise KubetuneError(f"claim {job.claim_name} could not be replaced: {cause}")
            time.sleep(0.3)
        body = new_claim(job, cluster)
        body["metadata"].setdefault("annotations", {})[ACCESS_ANNOTATION] = access(cluster, image)
        undo.callback(self.kubectl.discard, claim := self.kubectl.create(body))
        return claim

    def _apply(self, job: _Job, undo: ExitStack) -> None:
        if before := job.before:
            undo.callback(self._restore, before)
            if status_of(before).phase == "Failed" and before["spec"] == job.accepted["spec"]:
                self.kubectl.apply(job.suspended)  # Only an edit makes a failed job run again.
                self._seen_by_the_operator(job)
        self.kubectl.apply(job.body)
        if job.is_held:  # kubectl apply leaves a field that no manifest has had.
            self.kubectl.patch_job(job.name, {"suspend": job.spec.suspend})

    def _restore(self, before: Object) -> None:
        metadata = before["metadata"]
        values = {f"/metadata/{key}": metadata.get(key, {}) for key in ("labels", "annotations")}
        changes = [{"op": "add", "path": path, "value": value} for path, value in values.items()]
        changes.append({"op": "add", "path": "/spec", "value": before["spec"]})
        try:
            self.kubectl.run("patch", JOBS, metadata["name"], "--type=json", "--patch", json.dumps(changes))
        except KubetuneError as error:
            say(f"{metadata['name']} may have its new spec: {error}")

    def _seen_by_the_operator(self, job: _Job) -> Object:
        deadline = time.monotonic() + _SECONDS_FOR_THE_OPERATOR
        while not is_observed(stored := self.kubectl.job(job.name)):
            if time.monotonic() > deadline:
                raise KubetuneError(
                    f"no operator has looked at {job.name}. Check that one runs, and serves this namespace"
                )
            time.sleep(0.3)
        return stored


def _read_job(
    path: Path, body: Object, others: list[Object], include: Sequence[str], hashed: dict[Path, tuple[int, str]]
) -> _Job:
    manifest = manifest_of(path, body)
    local = find_local_files(manifest, include, hashed)
    # The names of the uploaded folders follow from their content, so other content makes another run.
    for name, value in (local.paths | _version_of(manifest.spec, others)).items():
        apply_override(body, f"{name}={json.dumps(value, ensure_ascii=False)}")
    (body["metadata"].get("annotations") or {}).pop(BASE_DIR_ANNOTATION, None)
    return _Job(manifest.name, body, manifest_of(path, body).spec, local)


def _upstream_first(path: Path, jobs: list[_Job]) -> list[_Job]:
    """Order the jobs so that none starts from a model that a later one is about to replace."""
    by_name = {job.name: job for job in jobs}
    try:
        order = TopologicalSorter({job.name: by_name.keys() & {job.spec.model.from_job} for job in jobs}).static_order()
        return [by_name[name] for name in order] if any(job.spec.model.from_job for job in jobs) else jobs
    except CycleError as error:
        raise InputError(f"{path}: model.fromJob forms a cycle: {' -> '.join(reversed(error.args[1]))}") from None


def _version_of(spec: Spec, others: list[Object]) -> dict[str, str]:
    """Compute a data.version that covers the ConfigMaps in the manifest's file from which the job reads inputs."""
    names = {volume.config_map.get("name") for _, volume in defining_mounts(spec) if volume.config_map}
    contents = [
        [other.get("data"), other.get("binaryData")]
        for other in others
        if other.get("kind") == "ConfigMap" and other.get("metadata", {}).get("name") in names
    ]
    return {"data.version": digest(json.dumps([spec.data.version, contents], sort_keys=True))} if contents else {}
