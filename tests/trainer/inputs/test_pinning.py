"""Which Python files and models a run is pinned to."""

import json
import shutil

import pytest

from kubetune_api.errors import InputError
from kubetune_api.records import RunRecord
from kubetune_trainer.inputs import hub, pinning

VALIDATED = {"validationFraction": 0.2}


def python(file):
    return [{"type": "python", "function": f"{file}:score", "name": file.removesuffix(".py")}]


def test_the_files_of_a_transform_and_a_reward_define_the_run_and_a_metrics_does_not(job, tmp_path):
    data, evaluation = VALIDATED | {"transform": "shape.py:row"}, {"metrics": python("metric.py")}
    this = job(task="grpo", data=data, rewards=python("prize.py"), evaluation=evaluation)
    fields = {"shape.py": "data.transform", "prize.py": "rewards[0]", "metric.py": "evaluation.metrics[0]"}
    for file, field in fields.items():
        with pytest.raises(InputError, match=f"there is no file .*{file}") as refusal:
            pinning.pin(this.manifest)
        assert str(refusal.value).startswith(field)
        (tmp_path / file).write_text("raise SystemExit")
    before = pinning.pin(this.manifest).fingerprints
    for file in fields:
        (tmp_path / file).write_text("# edited")
    assert pinning.changes(before, pinning.fingerprints(this.manifest)).startswith("prize.py, shape.py changed")


def test_a_teacher_from_the_hub_keeps_its_commit(job, monkeypatch):
    commits = iter(["first", "second"])
    monkeypatch.setattr(hub, "resolve_commit", lambda field, repo, revision: f"{repo}@{revision}:{next(commits)}")
    manifest = job(task="distill", teacher={"name": "team/large", "revision": "v2"}).manifest
    assert pinning.pin(manifest, pinning.pin(manifest)).teacher_commit == "team/large@v2:first"


def test_a_local_teacher_is_fingerprinted_and_no_export_needs_it(job, tiny, tmp_path):
    teacher = shutil.copytree(tiny(), tmp_path / "teacher")
    with pytest.raises(InputError, match=r"teacher\.revision applies only to a Hub id"):
        pinning.pin(job(task="distill", teacher={"name": "teacher", "revision": "v2"}).manifest)
    manifest = job(task="distill", teacher={"name": "teacher"}).manifest
    files = pinning.hash_models(manifest, None)
    record = RunRecord(**dict(pinning.pin(manifest)), run_id="", dtype="float32", versions={}, model_files=files)
    (teacher / "config.json").write_text(json.dumps({}))
    assert "teacher/config.json changed" in pinning.model_changes(record, pinning.hash_models(manifest, record))
    pinning.require_same_model(manifest, record)
