"""Jobs under the stand-in for Kueue, and the real Job controller."""

import pytest

from tests.e2e.cluster import eventually, ready

pytestmark = pytest.mark.e2e

FLAVORS = {"first": {}, "second": {"tolerations": [{"key": "spot", "operator": "Exists"}]}}


def until_running_again(job, status):
    return job.until(lambda now: now["attempt"] > status["attempt"] and now["phase"] == "Running")


def end(job, node, status):
    """Have the scripted pods of that node exit."""
    job.namespace.kubectl("exec", "files", "--", "sh", "-c", f"echo {status} >/workspace/{job.name}/exit-{node}")


@pytest.mark.long
def test_a_run_keeps_its_checkpoint_and_its_workload(kueue, submit):
    kueue.queue("gpus", flavors=FLAVORS)
    job = submit("queued", cluster={"nodes": 2, "queue": "gpus", "maxRestarts": 0})
    status, workload = job.until_past(0), kueue.workload(job.name)["metadata"]["uid"]
    assert status["child"]["backend"] == "job"

    kueue.fill("gpus", "first")
    kueue.preempt(job.name)
    resumed = until_running_again(job, status)
    saved = job.until(lambda now: "checkpoint" in now)["checkpoint"]["step"]
    assert (resumed["restarts"], saved >= status["progress"]["step"]) == (0, True)
    job.until_past(saved)
    leader, peer = job.pod_names(resumed["attempt"])
    assert f"Resuming from step {saved} of" in job.namespace.kubectl("logs", leader)
    assert "spot" in str(job.namespace.get("pod", leader)["spec"]["tolerations"])

    kueue.fill("gpus")
    job.namespace.kubectl("delete", "pod", peer, "--wait=false")
    assert until_running_again(job, resumed)["restartsByReason"] == {"PodDeleted": 1}
    assert kueue.workload(job.name)["metadata"]["uid"] == workload


@pytest.mark.long
def test_a_preemption_during_the_export_is_no_restart(backend, kueue, submit_scripted):
    if backend == "pytorchjob":
        kueue.manage_pytorchjobs()
    kueue.queue("gpus")
    urgent = kueue.priority_class("urgent", 5)
    cluster = {"nodes": 2, "backend": backend, "queue": "gpus", "queuePriorityClass": urgent, "maxRestarts": 0}
    job = submit_scripted(f"exporting-{backend}", cluster=cluster)
    status = job.until_phase("Running")
    assert kueue.workload(job.name)["spec"]["priority"] == 5
    eventually(lambda: job.name in job.namespace.kubectl("exec", "files", "--", "ls", "/workspace"))
    end(job, 1, 0)
    eventually(lambda: "Succeeded" in {pod["status"]["phase"] for pod in job.find("pods", status["attempt"])})
    kueue.preempt(job.name)
    until_running_again(job, status)
    end(job, 0, 0)
    status = job.until_phase("Succeeded")
    assert (status["restarts"], status.get("lastFailure")) == (0, None)


def test_waits_that_cannot_end_and_then_a_failure_that_frees_the_quota(kueue, submit_scripted):
    job = submit_scripted("hopeless", cluster={"queue": "gpus", "maxRestarts": 0})
    assert "no LocalQueue gpus" in job.until_reason("QueueNotFound")
    kueue.queue("gpus", quota={"cpu": "50m", "memory": "8Gi"})
    job.until(lambda status: "maximum capacity" in ready(status)["message"] and ready(status)["reason"] != "Queued")
    kueue.queue("gpus")
    status = job.until_phase("Running")
    kueue.set_active(job.name, False)
    job.until_reason("WorkloadDeactivated")
    kueue.set_active(job.name, True)
    status = until_running_again(job, status)
    assert {("Warning", "QueueNotFound"), ("Warning", "Inadmissible"), ("Warning", "Requeued")} <= job.events()

    end(job, 0, 1)
    assert job.until_phase("Failed")["restarts"] == 0
    eventually(lambda: "Finished" in {c["type"] for c in kueue.workload(job.name)["status"]["conditions"]})
    assert "Error" in job.namespace.kubectl("logs", *job.pod_names(status["attempt"]))


def test_a_default_queue_is_a_queue(kueue, submit_scripted):
    kueue.queue("default", quota={"cpu": 4, "memory": "8Gi", "nvidia.com/gpu": 1})
    first = submit_scripted("first", cluster={"gpusPerNode": 1, "ttlSecondsAfterFinished": 0})
    first.until_phase("Running")
    second = submit_scripted("second", cluster={"gpusPerNode": 1})
    status = second.until(lambda status: "insufficient unused quota" in ready(status)["message"])
    assert (status["phase"], status["child"]["backend"], "activeSince" in status) == ("Queued", "job", False)
    assert ("Normal", "Prepared") in second.events()
    end(first, 0, 0)
    second.until_phase("Running")
    eventually(lambda: first.find("jobs") + first.find("pods") == [])
    assert first.status["phase"] == "Succeeded"
