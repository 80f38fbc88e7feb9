"""The slow cluster tests: `make faults`."""

import json

import pytest

from tests.e2e.cluster import ready
from tests.e2e.disturbances import DISTURBANCES, SPEC, Scene
from tests.e2e.installation import is_testcluster
from tests.operator.manifests import merged

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module", autouse=True)
def only_on_testcluster():
    if not is_testcluster():
        pytest.skip("these tests break the cluster, so they run only on hack/testcluster")


@pytest.fixture(scope="module", params=["pytorchjob", "job"])
def scene(request, apply_job, volume, operator, kubeflow):
    """One job for each backend, which goes through every disturbance in turn."""
    if request.param == "pytorchjob" and not kubeflow:
        pytest.skip("the cluster runs no PyTorchJobs")
    job = apply_job(f"hardy-{request.param}", **merged(SPEC, {"cluster": {"backend": request.param}}))
    yield Scene(job, volume, operator)
    job.delete()


@pytest.mark.parametrize("name", DISTURBANCES)
def test_the_job_trains_on_after(name, scene):
    scene.job.edit(cluster={"maxRestarts": 1})  # If an earlier test made the job fail, this one can still run.
    scene.until_training()
    DISTURBANCES[name].undergo(scene)


def test_the_number_of_nodes_changes_midway(scene):
    first = scene.until_training()
    for nodes in (1, 3):
        attempt = scene.job.status["attempt"]
        scene.job.edit(cluster={"nodes": nodes})
        status = scene.until_training(attempt)
        assert (len(scene.pods()), status["runId"], status["restarts"]) == (nodes, first["runId"], first["restarts"])
    lines = scene.volume.read(f"/workspace/{scene.job.name}/{status['runId']}/metrics.jsonl").splitlines()[:-1]
    assert len(lines) > first["checkpoint"]["step"]
    assert [json.loads(line)["step"] for line in lines] == list(range(1, len(lines) + 1))
    scene.job.edit(suspend=True)


def test_a_single_pod_that_freezes_whole_is_ended_by_the_operator(submit, volume, operator):
    scene = Scene(submit("frozen", **SPEC | {"cluster": {"nodes": 1}}), volume, operator)
    scene.until_training()
    assert "has not answered" in DISTURBANCES["frozen_pod"].undergo(scene)["lastFailure"]["message"]


def test_a_loss_that_diverges_fails_at_once(backend, submit):
    training = {"learningRate": 1e20, "warmupSteps": 0}
    status = submit(f"wild-{backend}", training=training, cluster={"nodes": 2, "backend": backend}).until_phase(
        "Failed"
    )
    assert (status["attempt"], ready(status)["reason"]) == (1, "Diverged")
