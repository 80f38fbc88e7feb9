"""The tasks with a teacher or a statistic of the whole step give on two nodes what they give on one machine."""

import json

import pytest

from tests.e2e.installation import TINY_JOB
from tests.support.jobs import Job, judged, sums
from tests.support.models import save_tiny_model

pytestmark = [pytest.mark.e2e, pytest.mark.long]


@pytest.mark.parametrize("task", ["distill", "kto"])
def test_two_nodes_have_the_losses_of_one_process(task, submit, volume, tiny_model, tmp_path):
    spec = {"task": task, "adapter": TINY_JOB["adapter"] | {"dropout": 0}}
    spec["training"] = TINY_JOB["training"] | {"maxSteps": 4}
    if task == "distill":
        volume.upload(save_tiny_model(tmp_path / "teacher", "granite"), "teacher")
        spec["teacher"] = {"name": "teacher"}
    local = Job(tmp_path, tiny_model, sums(12) if task == "distill" else judged(12), **spec)
    volume.upload(tmp_path / "train.jsonl", f"{task}.jsonl")
    job = submit(task, data={"train": [{"path": f"{task}.jsonl"}]}, cluster={"nodes": 2}, **spec)

    expected, status = local.run().column("loss"), job.until_phase("Succeeded")
    lines = volume.read(f"/workspace/{task}/{status['runId']}/metrics.jsonl").splitlines()
    assert len(set(expected)) > 2
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx(expected, abs=1e-5)
