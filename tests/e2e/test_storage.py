"""Volumes as clouds give them, and the check that comes before a job asks for GPUs."""

import pytest

from tests.e2e.admission import openshift
from tests.e2e.cluster import eventually, ready
from tests.e2e.hub import DATASET, GATED_MODEL, MODEL, cluster_hub
from tests.e2e.installation import SHARED_CLASS, is_testcluster, place_of

pytestmark = pytest.mark.e2e

OWN_CLAIM = {"claimName": None, "size": "1Gi"}
ON_THE_HUB = {
    "model": {"name": MODEL},
    "data": {
        "train": [{"dataset": DATASET, "subset": "main"}],
        "columns": {"prompt": "question", "completion": "answer"},
    },
    "training": {"maxSteps": 2},
}


@pytest.fixture(scope="module", autouse=True)
def only_on_testcluster():
    if not is_testcluster():
        pytest.skip("needs the storage classes of hack/testcluster")


def until_written(job):
    """The host's folder of the job's own claim, once the scripted pod has written there."""
    job.until_phase("Running")
    folder = place_of(job.namespace, f"{job.name}-workspace").folder
    return eventually(lambda: (folder / job.name).exists() and folder)


def test_correcting_the_manifest_replaces_a_claim_that_cannot_bind(submit_scripted, namespace):
    job = submit_scripted("corrected", cluster={"backend": "job", "storage": OWN_CLAIM | {"storageClassName": "typo"}})
    assert '"typo" not found' in job.until_reason("ProvisioningFailed")
    job.edit(cluster={"storage": {"storageClassName": None, "size": "2Ti"}})
    assert "(2Ti, ReadWriteOnce, standard) has no volume" in job.until_reason("ClaimNotBound")
    job.edit(cluster={"nodes": 2, "storage": {"size": "1Gi"}})
    until_written(job)
    assert namespace.get("pvc", "corrected-workspace")["spec"]["storageClassName"] == SHARED_CLASS


def test_a_users_claim_keeps_its_group_and_mode_beside_a_new_disk(submit_scripted, namespace):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "corpus"}, "spec": spec})
    volumes = [{"name": "corpus", "persistentVolumeClaim": {"claimName": "corpus"}}]
    cluster = {"storage": OWN_CLAIM, "volumes": volumes, "volumeMounts": [{"name": "corpus", "mountPath": "/corpus"}]}
    job = submit_scripted("reader", data={"train": [{"path": "/corpus/rows.jsonl"}]}, cluster=cluster)
    assert until_written(job).stat().st_gid == 65532
    theirs = place_of(namespace, "corpus").folder
    submit_scripted("reader", cluster={"storage": {"claimName": "corpus"}}).until_phase("Failed")
    assert (theirs.stat().st_gid, theirs.stat().st_mode & 0o7777) == (0, 0o755)


def test_ids_can_be_left_to_openshift(submit_scripted, namespace):
    with openshift(namespace) as ids:
        job = submit_scripted("assigned", cluster={"backend": "job", "storage": OWN_CLAIM})
        assert "platformIds" in job.until_reason("Forbidden")
        job.edit(cluster={"securityContext": {"platformIds": True}})
        assert (until_written(job) / job.name).stat().st_uid == ids[0]


def test_no_gpu_is_taken_and_no_volume_tied_for_a_gated_model(submit, namespace, tiny_model):
    with cluster_hub(namespace, tiny_model):
        job = submit(
            "gated", **ON_THE_HUB | {"model": {"name": GATED_MODEL}}, cluster={"gpusPerNode": 1, "storage": OWN_CLAIM}
        )
        status = job.until_phase("Failed")
    assert (ready(status)["reason"], status["attempt"]) == ("InvalidInput", 1)
    assert "restricted" in ready(status)["message"]
    assert "nvidia.com/gpu" not in str([pod["spec"]["containers"] for pod in job.find("pods")])
    assert namespace.get("pvc", "gated-workspace")["status"]["phase"] == "Pending"


@pytest.mark.long
def test_a_volume_that_refuses_chmod_is_filled_on_a_cpu_and_trained_on(submit, namespace, tiny_model):
    storage = OWN_CLAIM | {"storageClassName": "no-chmod", "accessMode": "ReadWriteMany"}
    with cluster_hub(namespace, tiny_model):
        job = submit("azure", **ON_THE_HUB, cluster={"gpusPerNode": 1, "backend": "job", "storage": storage})
        status = job.until_phase("Succeeded")
    assert (status["attempt"], status["restarts"]) == (2, 0)
    assert "using cached tokens" in namespace.kubectl("logs", *job.pod_names(attempt=2))


def test_a_volume_that_cannot_rename_is_refused(submit):
    storage = OWN_CLAIM | {"storageClassName": "no-rename", "accessMode": "ReadWriteMany"}
    status = submit("bucket", **ON_THE_HUB, cluster={"backend": "job", "storage": storage}).until_phase("Failed")
    assert (ready(status)["reason"], "rename" in ready(status)["message"]) == ("InvalidInput", True)
