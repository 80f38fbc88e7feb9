"""What a user does to a job, and what goes wrong with one."""

import pytest

from tests.e2e.cluster import eventually, ready
from tests.e2e.installation import BROKEN, is_testcluster
from tests.support.jobs import write_rows

pytestmark = pytest.mark.e2e


def test_bad_data_fails_at_once_in_the_trainers_words(backend, submit, volume, tmp_path):
    volume.upload(write_rows(tmp_path / "rows", [{"colour": "red"}]), "colours.jsonl")
    job = submit(
        f"bad-{backend}", data={"train": [{"path": "colours.jsonl"}]}, cluster={"nodes": 2, "backend": backend}
    )
    status = job.until_phase("Failed")
    job.namespace.kubectl("wait", "ftj", job.name, "--for=condition=Failed", "--timeout=60s")
    assert (status["attempt"], status["restarts"], status["lastFailure"]["reason"]) == (1, 0, "InvalidInput")
    assert "colours.jsonl" in ready(status)["message"]
    assert ("Warning", "InvalidInput") in job.events()
    # The pod that was slower to fail may be deleted by the Job controller.
    kept = [pod["metadata"]["name"] for pod in job.find("pods") if "deletionTimestamp" not in pod["metadata"]]
    logs = "".join(job.namespace.kubectl("logs", pod) for pod in kept)
    assert ready(status)["message"] in logs
    assert len(kept) == 2 or backend == "job"


@pytest.mark.long
def test_suspend_resume_edit_revert_and_run_out_of_time(submit, volume):
    job = submit("edited")
    first = job.until_past(0)["runId"]

    job.edit(suspend=True)
    status = job.until(lambda status: status["phase"] == "Suspended" and "checkpoint" in status)
    saved = status["checkpoint"]["step"]
    assert saved == status["progress"]["step"] > 0
    eventually(lambda: job.pod_names() == [])

    job.edit(suspend=False)
    reached = job.until_past(saved)["progress"]["step"]
    assert f"Resuming from step {saved} of" in job.namespace.kubectl("logs", *job.pod_names())

    job.edit(training={"seed": 7})
    second = job.until(lambda status: status["runId"] != first and "progress" in status)["runId"]
    assert "seed: 7" in volume.read(f"/workspace/{job.name}/{second}/job.yaml")

    job.edit(training={"seed": 42})
    status = job.until(lambda status: status["runId"] == first and "checkpoint" in status)
    assert status["checkpoint"]["step"] >= reached
    assert (status["attempt"], status["restarts"]) == (4, 0)

    job.until_past(saved := status["checkpoint"]["step"])
    job.edit(cluster={"activeDeadlineSeconds": 1})
    job.until_phase("Failed")
    status = eventually(lambda: (status := job.status)["checkpoint"]["step"] > saved and status)
    assert (ready(status)["reason"], status["attempt"]) == ("DeadlineExceeded", 4)
    assert status["checkpoint"]["step"] == status["progress"]["step"]


def test_a_pod_that_vanishes_while_the_operator_is_down(backend, submit, operator):
    job = submit(f"vanished-{backend}", cluster={"backend": backend})
    job.until_phase("Running")
    operator.scale(0)
    try:
        job.namespace.kubectl("delete", "pod", *job.pod_names(), "--force")
    finally:
        operator.scale(1)
    status = job.until(lambda status: (status["attempt"], status["phase"]) == (2, "Running"))
    assert (status["restartsByReason"], status["failures"]) == ({"PodDeleted": 1}, 0)
    assert [pod for pod in job.find("pods", attempt=1) if pod["status"]["phase"] in ("Pending", "Running")] == []


def test_crashes_use_up_the_restarts_and_an_edit_tries_again(backend, submit):
    job = submit(f"crash-{backend}", cluster={"backend": backend, "maxRestarts": 1} | BROKEN)
    status = job.until_phase("Failed")
    assert (ready(status)["reason"], status["attempt"]) == ("TooManyFailures", 2)
    assert status["restartsByReason"] == {"Crashed": 1}
    eventually(lambda: job.pod_names(attempt=1) == [])
    assert "PYTHONHOME" in job.namespace.kubectl("logs", *job.pod_names(attempt=2))

    job.edit(cluster={"env": []})
    assert job.until_phase("Running")["attempt"] == 3


@pytest.mark.long
def test_a_job_that_cannot_use_its_gpus_fails_at_once(submit):
    if not is_testcluster():
        pytest.skip("needs hack/testcluster, whose nodes advertise GPUs that they do not have")
    job = submit("no-cuda", cluster={"backend": "job", "gpusPerNode": 1})
    status = job.until_phase("Failed")
    assert (ready(status)["reason"], status["attempt"], status["restarts"]) == ("GpuUnavailable", 2, 0)
    assert " on node node-" in ready(status)["message"]
    assert "set cluster.gpusPerNode to 0" in ready(status)["message"]


@pytest.mark.parametrize("delete_with_job", [False, True])
def test_the_jobs_own_claim(submit, namespace, delete_with_job):
    storage = {"claimName": None, "size": "1Gi", "deleteWithJob": not delete_with_job}
    job = submit(
        f"claim-{delete_with_job}".lower(), cluster={"backend": "job", "maxRestarts": 0, "storage": storage} | BROKEN
    )
    assert job.until_phase("Failed")["lastFailure"]["reason"] == "Crashed", "the pod got as far as running"

    def claim():
        return namespace.get("pvc", f"{job.name}-workspace")

    job.edit(suspend=True, cluster={"storage": {"deleteWithJob": delete_with_job}})
    eventually(lambda: bool(claim()["metadata"].get("ownerReferences")) == delete_with_job)
    job.delete()
    eventually(lambda: job.pod_names() == [] and (claim() is None) == delete_with_job)


def test_a_job_that_is_deleted_and_applied_again_waits_for_its_old_pod(submit, namespace):
    cluster = {"backend": "job", "nodeSelector": {"pool": "absent"}}
    job = submit("twice", cluster=cluster)
    job.until_reason("Unschedulable")
    (old,) = job.pod_names()
    namespace.kubectl("delete", "ftj", job.name, "--cascade=orphan")
    assert old in submit("twice", cluster=cluster).until_reason("Stopping")
    namespace.kubectl("delete", "jobs", f"--selector=kubetune.io/job={job.name}")
    job.until_reason("Unschedulable")
