"""training.continueFrom. At a constant rate on rows in order, two runs of three steps must equal one of six."""

import json
import shutil
import signal

import pytest
from safetensors.torch import load_file

from kubetune.cluster.local_files import find_local_files
from kubetune_api.errors import InputError
from kubetune_api.manifest import load_manifest
from kubetune_trainer.inputs import pinning
from tests.support.faults import MidReference, MidStep, power_cut, terminate_the_command
from tests.support.jobs import STEADY, Job, labelled, pairs, sums, write_rows
from tests.support.models import save_tiny_model
from tests.support.rewards import grpo_job

IN_ORDER = {"data": {"shuffle": False}, "training": STEADY, "checkpoint": {"every": 1}}
CONTINUED = ("--set", "training.continueFrom=first")


def weights(run):
    return {name: tensor.float().tolist() for name, tensor in load_file(run / "model/model.safetensors").items()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny):
    return Job(tmp_path_factory.mktemp("finished"), tiny(), sums(12), **IN_ORDER).run()


@pytest.fixture
def this(finished, job, tmp_path):
    """A job that has finished, in first/."""
    shutil.copytree(finished.path, tmp_path / "first")
    return job(sums(12), **IN_ORDER)


def test_it_goes_on_as_the_first_run_would_have_and_resumes_without_that_run(this):
    whole = this.run("--set", "training.epochs=2", output="whole")
    this.start(*CONTINUED, fault=MidStep(3, power_cut)).expect(-signal.SIGKILL)
    shutil.rmtree(this.folder / "first")
    run = this.run(*CONTINUED)
    assert run.column("step") == [1, 2, 3]
    assert run.column("loss") == whole.column("loss")[3:]
    assert weights(run) == weights(whole)
    this.run(*CONTINUED, "--set", "export.dtype=float16")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("spec", "processes"),
    [
        ({"adapter": {"type": "none"}, "runtime": {"strategy": "fsdp"}}, 2),
        ({"runtime": {"strategy": "deepspeed"}}, 2),
        ({"model": {"dtype": "bfloat16", "extraTokens": ["plus"]}, "adapter": {"type": "dora"}}, 1),
        ({"training": STEADY | {"optimizer": "adamw8bit"}, "model": {"quantization": "nf4"}}, 1),
        ({"task": "dpo"}, 1),
    ],
    ids=["full-fsdp", "deepspeed", "new-tokens-bfloat16", "qlora-8bit", "dpo"],
)
def test_every_kind_of_state_is_carried_over(job, spec, processes):
    this, on = job(pairs(12) if "task" in spec else sums(12), **IN_ORDER | spec), ("--processes", processes)
    this.run(*on, output="first")
    whole, run = this.run(*on, "--set", "training.epochs=2", output="whole"), this.run(*on, *CONTINUED)
    assert run.column("loss") == whole.column("loss")[3:]
    assert weights(run) == weights(whole)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "spec",
    [
        {"adapter": {"type": "mora"}},
        {"model": {"dtype": "bfloat16"}},
        {"model": {"quantization": "nf4"}},
        {"task": "dpo"},
    ],
    ids=["remora", "bfloat16", "nf4", "dpo"],
)
def test_the_relora_base_is_copied_with_its_count_of_merges(job, spec):
    """The first run has a merge after step 3 and ends at step 4. The other two merge again after step 6."""
    rows = pairs(8) if "task" in spec else sums(8)
    this = job(rows, **IN_ORDER | spec | {"relora": {"every": 3, "warmupSteps": 0}})
    this.run("--set", "training.maxSteps=4", output="first")
    whole = this.run("--set", "training.maxSteps=8", output="whole")
    second = (*CONTINUED, "--set", "training.maxSteps=4", "--set", "relora.every=2")
    if "task" in spec:
        this.start(*second, fault=MidReference(1, terminate_the_command)).expect(75)
        assert this.run_at().checkpoints == [0]
    this.start(*second, fault=MidStep(2, power_cut)).expect(-signal.SIGKILL)
    shutil.rmtree(this.folder / "first")
    run = this.run(*second)
    assert run.column("loss") == whole.column("loss")[4:]
    assert weights(run) == weights(whole)
    assert json.loads((run / "adapter/kubetune.json").read_text())["merges"] == 2


@pytest.mark.long
def test_grpo_is_still_held_to_the_first_runs_start(tmp_path, tiny):
    this = grpo_job(tmp_path, tiny(), training=STEADY | {"beta": 0.1, "maxSteps": 3}, relora={"every": 2})
    first = this.run(output="first")
    assert first.column("kl")[0] < 1e-6 < 1e-4 < this.run(*CONTINUED).column("kl")[0]


@pytest.mark.long
def test_a_classifier_keeps_its_labels(job, bert, tmp_path):
    this = job(labelled(10), bert, task="classify")
    first = this.run(output="first")
    write_rows(tmp_path / "train.jsonl", [*labelled(10), {"text": "What?", "label": "toast"}])
    assert "has no label 'toast'" in this.start(*CONTINUED).expect(2).err
    write_rows(tmp_path / "train.jsonl", [row for row in labelled(10) if row["label"] != "eggs"])
    configs = [json.loads((run / "model/config.json").read_text()) for run in (first, this.run(*CONTINUED))]
    assert configs[0]["id2label"] == configs[1]["id2label"] == {"0": "eggs", "1": "ham", "2": "spam"}


def test_the_refusal_of_another_length_says_how_to_go_on(this):
    refusal = this.start("--set", "training.epochs=2", output="first").expect(2).err
    assert f"set training.continueFrom to {this.folder / 'first'}" in refusal
    assert "cannot replace" in this.start(*CONTINUED, "--overwrite", output="first").expect(2).err


def pinned(job, *overrides):
    return pinning.pin(load_manifest(job.path, [CONTINUED[1], *overrides]))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("adapter.rank=8", "adapter.rank is 8, and was 16"),
        ("training.optimizer=sgd", "training.optimizer is sgd, and was adamw"),
        ("data.template=chatml", "data.template is chatml"),
        ("model.name=other", "model.name is other, and was other files"),
        ("training.continueFrom=nowhere", "nowhere is not a run directory"),
        ("training.continueFrom=first/model", "It lies in the run .*first$"),
        ("training.continueFrom=first/checkpoints/step-00000003", "It lies in the run .*first$"),
    ],
)
def test_what_does_not_fit_the_first_run_is_refused(this, override, words):
    save_tiny_model(this.folder / "other", intermediate_size=8)
    with pytest.raises(InputError, match=f"training.continueFrom: .*{words}"):
        pinned(this, override)


def test_the_same_model_may_lie_elsewhere_and_submit_sends_only_what_is_read(this, tiny):
    shutil.copytree(tiny(), this.folder / "moved")
    origin = pinned(this, "model.name=moved", "adapter.dropout=0.1", "training.seed=1").origin
    found = find_local_files(load_manifest(this.path, [CONTINUED[1]]), [], {})
    folder, _, inside = found.paths["training.continueFrom"].rpartition("/")
    for name, file in found.uploads[folder].files.items():
        (this.folder / "sent" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, this.folder / "sent" / name)
    assert pinned(this, f"training.continueFrom=sent/{inside}").origin == origin
    assert [path.name for path in (this.folder / "sent" / inside).glob("*/*")] == ["step-00000003"]


def test_a_run_that_is_damaged_pruned_or_unfinished_is_refused(this):
    first = this.run_at("first")
    (first / "checkpoints/step-00000003/optimizer.safetensors").write_bytes(b"")
    assert "optimizer.safetensors does not match its checksum" in this.start(*CONTINUED).expect(2).err
    shutil.rmtree(first / "checkpoints")
    with pytest.raises(InputError, match=r"is missing.*adapter\.from"):
        pinned(this)
    (first / "run.json").write_text(json.dumps(json.loads((first / "run.json").read_text()) | {"finished": None}))
    (first / "result.json").unlink()
    with pytest.raises(InputError, match="has not finished"):
        pinned(this)
