"""Two nodes split a model with what the image holds, and find each other under the longest name that a job can have."""

import pytest

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize(("strategy", "named"), [("fsdp", "auto"), ("deepspeed", "job")])
@pytest.mark.long
def test_a_split_job_succeeds_and_then_stays_finished(submit, kubeflow, strategy, named):
    job = submit(
        f"9.{strategy}".ljust(253, "x"),
        training={"maxSteps": 3},
        runtime={"strategy": strategy},
        cluster={"nodes": 2, "backend": named, "maxRestarts": 0},
    )
    status = job.until_phase("Succeeded")
    assert status["progress"]["step"] == 3
    assert f"Strategy: {strategy}" in job.namespace.kubectl("logs", job.pod_names()[0])
    assert status["child"]["backend"] == ("pytorchjob" if named == "auto" and kubeflow else "job")

    job.edit(checkpoint={"keep": 5})
    assert job.until_phase("Succeeded")["attempt"] == 1
