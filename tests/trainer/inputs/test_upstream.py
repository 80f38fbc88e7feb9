"""model.fromJob on one machine."""

import json
import re
import shutil

import pytest
import yaml

from kubetune_api.errors import InputError
from kubetune_api.manifest import load_manifest
from kubetune_api.runid import run_id
from kubetune_trainer.inputs import pinning
from kubetune_trainer.inputs.upstream import resolve
from tests.support.commands import Command
from tests.support.jobs import Run, document, pairs, sums, write_rows

SHORT = {"training": {"batchSize": 4, "maxSteps": 2, "warmupSteps": 0, "learningRate": 0.01}}


def write(folder, name, **spec):
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(document(**SHORT, **spec) | {"metadata": {"name": name}}))


def run(folder, name, *overrides, code=0):
    settings = [word for override in overrides for word in ("--set", override)]
    return Command("run", f"{name}.yaml", "--metrics-port", 0, *settings, cwd=folder).expect(code)


def resolved(folder, *overrides, name="dpo"):
    return resolve(load_manifest(folder / f"{name}.yaml", overrides), folder / "runs")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("chain")
    write_rows(folder / "train.jsonl", sums(8))
    write_rows(folder / "pairs.jsonl", pairs(8))
    write(folder, "sft", model={"name": str(tiny())})
    write(folder, "dpo", task="dpo", model={"fromJob": "sft"}, data={"train": [{"path": "pairs.jsonl"}]})
    assert "holds no run of job sft. Run that job first" in run(folder, "dpo", code=2).err
    assert "follows from the model of sft" in Command("validate", folder / "dpo.yaml").expect(0).out
    run(folder, "sft")
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def test_a_job_starts_from_the_upstream_run_that_was_run_last(folder):
    (first,) = (folder / "runs/sft").iterdir()
    run(folder, "dpo")
    (chained,) = map(Run, (folder / "runs/dpo").iterdir())
    run(folder, "dpo", "model.fromJob=null", f"model.name={first}/model")
    (named,) = {*(folder / "runs/dpo").iterdir()} - {chained.path}
    assert (chained / "model/model.safetensors").read_bytes() == (named / "model/model.safetensors").read_bytes()
    stored = load_manifest(chained / "job.yaml")
    assert (run_id(stored.spec), stored.locate(stored.spec.model.name)) == (chained.path.name, first / "model")

    run(folder, "sft", "training.seed=1")
    assert run_id(resolved(folder).spec) != chained.path.name
    for revision in (first.name, stored.spec.model.revision):
        pinned = resolved(folder, f"model.revision={revision}")
        assert (pinned.upstream, run_id(pinned.spec)) == (first, chained.path.name)
    assert "already finished" in run(folder, "sft").err
    assert run_id(resolved(folder).spec) == chained.path.name

    shutil.rmtree(named)
    with pytest.raises(InputError, match="forms a cycle: sft -> dpo -> sft"):
        resolved(folder, "model.name=null", "model.fromJob=dpo", name="sft")


def test_other_weights_under_one_run_id_make_another_run_and_a_card_does_not(folder):
    before = resolved(folder)
    listed = json.loads((record := before.upstream / "model/export.json").read_text())["files"]
    pinned, files = pinning.pin(before), pinning.hash_models(before, None)
    edit_json(record, files=listed | {"README.md": "0"})
    assert (resolved(folder), pinning.pin(before), pinning.hash_models(before, None)) == (before, pinned, files)
    edit_json(record, files=listed | {"model.safetensors": "0"})
    assert run_id(resolved(folder).spec) != run_id(before.spec)
    for start in (
        pinning.pin,
        lambda job: pinning.pin(job, pinned),
        lambda job: pinning.require_same_model(job, pinned),
    ):
        with pytest.raises(InputError, match=f"is {before.spec.model.revision}, but .* If job sft was exported again"):
            start(before)
    shutil.rmtree(before.upstream / "model")
    with pytest.raises(InputError, match=f"the model of job sft is no longer in {before.upstream}/model"):
        pinning.require_same_model(before, pinned)


def test_a_finished_job_names_the_upstream_export_that_it_has_lost(folder):
    pin = f"model.revision={resolved(folder).spec.model.revision}"
    run(folder, "dpo")
    run(folder, "sft", "export.dtype=float16")
    assert "If job sft was exported again" in run(folder, "dpo", pin, code=2).err


def test_a_revision_that_names_no_run_is_refused(folder):
    with pytest.raises(InputError, match=r"model\.revision: job sft has no run in .*0123456789"):
        pinning.pin(resolved(folder, "model.revision=0123456789"))


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ({"outcome": "Failed", "reason": "BelowRequirement", "message": "loss is 3"}, "missed its .*: loss is 3"),
        ({"outcome": "Failed", "message": "it diverged"}, r"failed \(it diverged\)"),
        ({"outcome": "Interrupted"}, "has not finished"),
        ({"exports": {"adapter": "there"}}, "has no model/.*export.merged"),
    ],
)
def test_an_upstream_run_that_left_no_good_model_is_refused(folder, result, words):
    pinned = resolved(folder)
    edit_json(pinned.upstream / "result.json", **result)
    for start in (lambda: resolved(folder), lambda: pinning.pin(pinned)):
        with pytest.raises(InputError, match=f"model.fromJob: the run of job sft in .* {words}"):
            start()


def test_a_manifest_that_was_run_only_with_overrides_names_those_runs(folder):
    write(folder, "sft", model={"name": "another"})
    (only,) = (folder / "runs/sft").iterdir()
    error = Command("report", "sft.yaml", cwd=folder).expect(2).err
    assert re.search(f"sft.yaml has not been run as it stands.* name one of its runs: runs/sft/{only.name}", error)


def test_a_job_cannot_start_from_itself(folder):
    with pytest.raises(InputError, match="dpo is this job itself"):
        resolved(folder, "model.fromJob=dpo")
