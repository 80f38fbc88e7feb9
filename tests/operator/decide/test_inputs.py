"""Which edits outside the run id make a job that has succeeded run again."""

import pytest

from kubetune_api.status import Child
from tests.operator.world import World


def mounting(name, path="/data", **volume):
    return {
        "volumes": [{"name": "rows", "configMap": {"name": name, **volume}}],
        "volumeMounts": [{"name": "rows", "mountPath": path}],
    }


def succeeded(path="/data/train.jsonl", **changes):
    world = World(data={"train": [{"path": path}], "validationFraction": 0.1}, **changes).settle()
    world.finish()
    assert world.settle().status.phase == "Succeeded"
    return world


def owner(world):
    (container,) = world.children[world.status.child.name][1]["spec"]["template"]["spec"]["containers"]
    return next(variable["value"] for variable in container["env"] if variable["name"] == "KUBETUNE_OWNER")


@pytest.mark.parametrize(
    ("path", "mount", "runs_again"),
    [
        ("/data/train.jsonl", "/data", True),
        ("rows/train.jsonl", "/workspace/rows/train.jsonl", True),
        ("/data/**/*.jsonl", "/data/june/", True),
        ("/data/train.jsonl", "/etc/certificates", False),
        ("/data/train.jsonl", "/dat", False),
    ],
)
def test_another_volume_where_inputs_are_read_makes_another_run(path, mount, runs_again):
    world = succeeded(path, cluster=mounting("v1", mount))
    world.edit(cluster=mounting("v1", mount, defaultMode=256))
    assert world.settle().status.phase == "Succeeded"
    world.edit(cluster=mounting("v2", mount))
    status = world.settle().status
    assert (status.phase, status.model is None) == (("Running", True) if runs_again else ("Succeeded", False))


def test_another_volume_of_a_metrics_file_judges_the_same_run_again():
    metrics = [{"type": "python", "function": "/code/score.py:score"}]
    world = succeeded(backends=["job"], evaluation={"metrics": metrics}, cluster=mounting("v1", "/code"))
    before = world.status.run_id, owner(world)
    world.edit(cluster=mounting("v2", "/code"))
    assert (world.settle().status.phase, world.status.run_id, owner(world)) == ("Running", *before)


def test_the_status_follows_the_directory_that_the_trainer_takes():
    data = {"train": [{"path": "/data/train.jsonl"}]}
    world = World(backends=["job"], data=data, cluster=mounting("v1")).settle()
    plain, first = world.status.run_id, owner(world)
    world.edit(cluster=mounting("v2"))
    world.settle(step=7)
    assert world.status.checkpoint is None
    assert owner(world) != first
    own = f"{plain}-{owner(world)}"
    for pod in world.running():
        world.exit(pod, 0, "Completed", runId=own, exports={"model": f"/workspace/demo/{own}/model"})
    status = world.settle().status
    assert (status.phase, status.run_id, status.model.path) == ("Succeeded", own, f"/workspace/demo/{own}/model")

    world.edit(cluster=mounting("v1"))
    assert (world.settle().status.run_id, owner(world)) == (plain, first)


@pytest.mark.parametrize(
    ("before", "after", "phase"),
    [
        ({}, {"every": 5}, "Succeeded"),
        ({}, {"earlyStopping": {}}, "Running"),
        ({"earlyStopping": {}}, {"earlyStopping": {"patience": 9}}, "Running"),
        ({"earlyStopping": {}}, {"earlyStopping": {}, "every": 5}, "Running"),
    ],
)
def test_a_setting_that_selects_the_exported_step_is_checked_again(before, after, phase):
    world = succeeded(evaluation=before)
    world.edit(evaluation=after)
    assert world.settle().status.phase == phase


def test_an_upgrade_runs_no_finished_job_again():
    world = succeeded(evaluation={"earlyStopping": {}}, cluster=mounting("v1"))
    released = Child.model_validate(world.status.child.to_dict() | {"exportHash": "44136fa355", "volumesHash": None})
    world.job["status"]["child"] = released.to_dict()
    assert (world.settle().status.phase, world.status.attempt) == ("Succeeded", 1)
