"""Where a run lives, and what may take its place."""

import json
import shutil

import pytest
import yaml

from tests.support.commands import Command
from tests.support.faults import MidStep, terminate_this_process
from tests.support.jobs import digest, sums, write_rows
from tests.support.models import save_tiny_model


def interrupted(this):
    this.start(fault=MidStep(2, terminate_this_process)).expect(75)
    return this.run_at()


def test_by_default_a_run_lives_under_its_name_and_id(job, tmp_path):
    this = job()
    run_id = Command("validate", this.path).expect(0).out.split()[-1]
    (tmp_path / "elsewhere").mkdir()
    Command("run", this.path, "--metrics-port", 0, cwd=tmp_path / "elsewhere").expect(0)
    record = json.loads((tmp_path / "elsewhere/runs/job" / run_id / "run.json").read_text())
    assert (record["formatVersion"], record["runId"]) == (1, run_id)
    assert {"torch", "transformers"} <= record["versions"].keys()
    assert "train.jsonl" in record["fingerprints"]


def test_a_finished_run_is_left_alone_even_when_its_data_is_gone(job, tmp_path):
    this = job()
    before = digest(this.run().path)
    (tmp_path / "train.jsonl").unlink()
    assert "already finished" in this.start("--result-file", tmp_path / "message").expect(0).err
    assert digest(this.run_at().path) == before
    assert json.loads((tmp_path / "message").read_text())["exports"]["model"] == str(this.run_at() / "model")


def test_a_deleted_model_is_exported_again(job):
    this = job()
    before = this.run().outcome
    shutil.rmtree(this.run_at() / "model")
    assert this.run().outcome == before


def test_the_saved_manifest_runs_again_as_it_is(job, tmp_path):
    this = job(training={"learningRate": None})
    run = this.run("--set", "training.maxSteps=2")
    assert yaml.safe_load((run / "job.yaml").read_text())["spec"]["training"]["learningRate"] == 2e-4
    Command("run", run / "job.yaml", "--output", tmp_path / "again", "--metrics-port", 0).expect(0)
    assert this.run_at("again").outcome == run.outcome


def test_a_moved_run_resumes(job, tmp_path):
    this = job()
    interrupted(this).path.rename(tmp_path / "moved")
    assert this.run(output="moved").outcome == this.run().outcome


def test_another_run_is_refused_by_its_fields_until_overwritten(job):
    this = job()
    run = this.run()
    (run / "notes.txt").write_text("mine")
    before, changes = digest(run.path), ("--set", "adapter.rank=2", "--set", "training.maxSteps=1")
    assert "differs in adapter.rank, training.maxSteps" in this.start(*changes).expect(2).err
    assert digest(run.path) == before
    this.run(*changes, "--overwrite")
    assert (run.column("step"), run.checkpoints, (run / "notes.txt").read_text()) == ([1], [1], "mine")


def test_a_folder_of_the_users_own_is_never_cleared(job, tmp_path):
    this = job()
    before = digest(tmp_path)
    assert "is not a run directory" in this.start("--overwrite", output=".").expect(2).err
    assert digest(tmp_path) == before


def test_a_run_cannot_overwrite_the_model_that_it_starts_from(job):
    this = job()
    this.run()
    assert "would replace" in this.start("--overwrite", "--set", "model.name=run/model").expect(2).err


def test_changed_data_is_refused_by_name_and_loses_nothing(job, tmp_path):
    this = job()
    run = interrupted(this)
    write_rows(tmp_path / "train.jsonl", sums(10, seed=1))
    error = this.start().expect(2).err
    assert "train.jsonl changed, or went missing, since this run began" in error
    assert "write its last checkpoint with `kubetune export`" in error
    assert run.checkpoints == [2]
    write_rows(tmp_path / "train.jsonl", sums(10))
    this.run()
    write_rows(tmp_path / "train.jsonl", sums(11))
    assert "train.jsonl changed" in this.start().expect(2).err


def test_a_changed_base_model_is_refused(job, tmp_path):
    this = job(base=save_tiny_model(tmp_path / "base"))
    interrupted(this)
    save_tiny_model(tmp_path / "base", initializer_range=0.2)
    assert "base/model.safetensors changed, or went missing, since this run began" in this.start().expect(2).err


def test_a_mistake_can_be_mended_in_place_before_the_run_has_begun(job):
    job([{"question": "a", "answer": "b"}]).start().expect(2)
    assert job(training={"maxSteps": 1}).run().result["outcome"] == "Succeeded"


def test_a_run_of_a_newer_format_is_refused(job):
    this = job()
    record = interrupted(this) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"formatVersion": 99}))
    assert "newer kubetune" in this.start().expect(2).err


def test_secrets_stay_out_of_the_log_and_the_run(job):
    this = job(cluster={"env": [{"name": "HF_TOKEN", "value": "hf_hush"}]})
    command = this.start(env={"HF_TOKEN": "hf_hush"}).expect(0)
    assert "hf_hush" not in command.out + command.err
    assert not [path for path in this.run_at().path.rglob("*") if path.is_file() and b"hf_hush" in path.read_bytes()]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.name=./nowhere", "model.name: there is no folder"),
        ("model.name=.", "model.name: . has no config"),
        ("model.revision=v2", "model.revision applies only to a Hub id"),
        ("model.config.hiden_size=8", "the nearest one is hidden_size"),
        ("model.config.hidden_size=64", "no weights that fit"),
        ("model.config.num_hidden_layers=3", "no weights that fit"),
        ("model.config.hidden_size=wide", "model.config"),
        ("model.config.vocab_size=9", "has no embedding for the token"),
        ("adapter.targetModules=[q_proj, query]", "query matches no layer"),
        ("data.validationFraction=0.99", "leaves none of the 10 rows"),
    ],
)
def test_a_wrong_model_or_setting_exits_2_with_the_cause(job, setting, message):
    this = job()
    assert message in this.start("--set", setting).expect(2).err
    assert (this.run_at().result["outcome"], this.run_at().result["reason"]) == ("Failed", "InvalidInput")


def test_a_real_divergence_exits_3(job):
    this = job(adapter={"type": "none"}, training={"learningRate": 1e38, "maxSteps": 9}, checkpoint={"every": 1})
    assert "diverged" in this.start().expect(3).err


def test_a_finished_model_is_never_replaced_without_overwrite(job, tmp_path):
    this = job()
    run = this.run()
    before = digest(run / "model")
    for name in ("checkpoints", "adapter"):
        shutil.rmtree(run / name)
    assert "there is no file" in this.start("--overwrite", "--set", "data.train[0].path=~typo/a.jsonl").expect(2).err
    write_rows(tmp_path / "train.jsonl", sums(11))
    assert "train.jsonl changed" in this.start().expect(2).err
    (run / "run.json").unlink()
    assert "run.json is missing" in this.start("--set", "training.seed=1").expect(2).err
    assert digest(run / "model") == before


def test_an_export_needs_the_folder_that_the_run_started_from(job, tmp_path):
    save_tiny_model(tmp_path / "gpt2")
    run = job(base="gpt2").run()
    shutil.rmtree(tmp_path / "gpt2")
    assert "gpt2 changed, or went missing" in Command("export", run.path, "--output", tmp_path / "new").expect(2).err


def test_a_wide_glob_does_not_read_the_run(job):
    this = job(data={"train": [{"path": "**/[tm]*.jsonl"}]})
    interrupted(this)
    assert this.run().column("step") == [1, 2, 3]


def test_a_glob_reads_the_users_files_in_a_run_directory_and_no_readme(job, tmp_path):
    this = job(data={"train": [{"path": "rows/**/*.*"}]})
    for name in ("a", "b"):
        (tmp_path / "rows" / name).mkdir(parents=True)
        write_rows(tmp_path / "rows" / name / "part.jsonl", sums(4))
    (tmp_path / "rows/README.md").write_text("These are sums.")
    assert this.run(output="rows/b").column("step") == [1, 2]
    assert len(this.encoded()[0]) == 8
    assert len(job(data={"train": [{"path": "rows/README.*"}]}).encoded()[0]) == 1
