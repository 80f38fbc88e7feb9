"""`kubetune submit`. A job that waits for files is first applied suspended, so that no pod starts without them."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from kubetune.cluster import agent
from kubetune.cluster.kubectl import JOBS, Kubectl, Object
from kubetune.cluster.local_files import find_local_files
from kubetune.cluster.screen import say
from kubetune.cluster.volume import Volume, mounted
from kubetune_api.errors import InputError, KubetuneError
from kubetune_api.job import BASE_DIR_ANNOTATION
from kubetune_api.manifest import apply_override, manifest_of, read_documents
from kubetune_api.runid import run_id
from kubetune_operator import storage
from kubetune_operator.identity import Identity
from kubetune_operator.resources import Create

_SECONDS_FOR_THE_OPERATOR = 60


class Submission:
    def __init__(self, kubectl: Kubectl, path: Path, overrides: Sequence[str], include: Sequence[str]) -> None:
        self._job, *self._others = read_documents(path, overrides)
        manifest = manifest_of(path, self._job)
        self._local = find_local_files(manifest, include)
        if self._local.moved:  # Other paths make another run.
            for field, place in self._local.moved.items():
                apply_override(self._job, f"{field}={json.dumps(place, ensure_ascii=False)}")
            manifest = manifest_of(path, self._job)
        metadata = self._job["metadata"]
        (metadata.get("annotations") or {}).pop(BASE_DIR_ANNOTATION, None)
        self.name, self._spec = manifest.name, manifest.spec
        self.kubectl = replace(kubectl, namespace=kubectl.namespace or metadata.get("namespace"))

    def send(self, image: str | None) -> None:
        kubectl, cluster = self.kubectl, self._spec.cluster
        before = kubectl.get(JOBS, self.name)
        for other in self._others:
            kubectl.apply(other)
        identity = _identity(kubectl.apply(self._job, "--dry-run=server"))
        claim = kubectl.get("pvc", storage.claim_name(identity, cluster))
        for field, path in self._local.absent.items():
            if claim is None:
                raise InputError(f"{field}: there is no file {path}, here or on a volume")
            say(f"{field}: there is no file {path} here, so it must be on the volume already")
        for field, path in self._local.moved.items():
            say(f"{field} is outside the manifest's folder. In the cluster it is {path}")
        if self._local.files and (obstacle := storage.obstacle(identity, cluster, claim)):
            raise InputError(obstacle.message)

        # Any edit, such as this one, also makes a failed job run again.
        if before["status"].get("phase") == "Failed" if before else self._local.files:
            kubectl.apply(self._job | {"spec": self._job["spec"] | {"suspend": True}})
            self._seen_by_the_operator()
        if self._local.files:
            self._upload(claim, image)
        kubectl.apply(self._job)
        say(f"{self.name} is applied. Run id: {run_id(self._spec)}")

    def _upload(self, claim: Object | None, image: str | None) -> None:
        job, cluster = self._seen_by_the_operator(), self._spec.cluster
        if claim is None:
            (create,) = storage.provide(_identity(job), cluster, None)
            assert isinstance(create, Create)
            claim = self.kubectl.apply(create.body)
        with mounted(self.kubectl, job, cluster, claim, image) as volume:
            upload_changes(volume, self._local.files)

    def _seen_by_the_operator(self) -> Object:
        deadline = time.monotonic() + _SECONDS_FOR_THE_OPERATOR
        while (job := self.kubectl.job(self.name))["status"]["observedGeneration"] < job["metadata"]["generation"]:
            if time.monotonic() > deadline:
                raise KubetuneError(
                    f"no operator has looked at {self.name}. Check that one runs, and serves this namespace"
                )
            time.sleep(0.3)
        return job


def upload_changes(volume: Volume, files: dict[str, Path]) -> None:
    """Several jobs may share a volume, and a run cannot go on once its files have changed."""
    try:
        here = {name: agent.describe(path) for name, path in files.items()}
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    there = volume.listing(here)
    if not (changed := {name: file for name, file in here.items() if there.get(name) != file}):
        return say("The volume has every file already")
    relied_on = volume.relied_on() if changed.keys() & there.keys() else {}
    for name in changed.keys() & there.keys():
        if run := next(filter(None, map(relied_on.get, [name, *map(str, PurePosixPath(name).parents)])), None):
            raise InputError(f"the volume has another {name}, on which {run} has trained. Give yours another name")
    return volume.upload(files, changed)


def _identity(job: Object) -> Identity:
    return Identity(*(job["metadata"][key] for key in ("namespace", "name", "uid")))
