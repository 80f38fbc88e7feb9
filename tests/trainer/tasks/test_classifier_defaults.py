"""A classifier's defaults have changed since the release, and its run id has not."""

import json
import shutil
from pathlib import Path

import pytest

from kubetune_api.runid import run_id
from kubetune_api.spec import Spec
from kubetune_trainer.data.sampling.steps import StepPlan
from tests.support.commands import Command
from tests.support.jobs import Run, digest, document

# Release 0.1.0 gave this id to the job of the archive below, and to each of these.
RELEASED_ID = "8c3a44ae77"
SPELLINGS = [{}, {"learningRate": 2e-4}, {"epochs": 1}, {"learningRate": 2e-4, "epochs": 1}]


def spec_of(training, task="classify", **adapter):
    return Spec.model_validate(document(task=task, adapter={"rank": 2} | adapter, training=training)["spec"])


def rate_and_steps(spec, rows):
    return spec.value("training", "learningRate"), StepPlan(rows, spec.training, True, spec.least_steps).total


@pytest.mark.parametrize(
    ("spec", "rows", "expected"),
    [
        (spec_of({}), 10_003, (1e-3, 626)),
        (spec_of({}), 770, (1e-3, 245)),
        (spec_of({}), 20, (1e-3, 40)),
        (spec_of({"epochs": 1}), 770, (1e-3, 49)),
        (spec_of({"maxSteps": 5}), 770, (1e-3, 5)),
        (spec_of({"learningRate": 2e-4}), 770, (2e-4, 49)),
        (spec_of({}, type="none", rank=16), 770, (2e-5, 245)),
        (spec_of({}, task="sft"), 770, (2e-4, 49)),
    ],
)
def test_the_rate_and_the_length_also_after_a_trip_through_job_yaml(spec, rows, expected):
    saved = Spec.model_validate(spec.resolved())
    assert rate_and_steps(spec, rows) == rate_and_steps(saved, rows) == expected
    assert (run_id(saved), saved.changed_defaults) == (run_id(spec), spec.changed_defaults)


def test_released_manifests_keep_their_ids():
    assert {run_id(spec_of({"batchSize": 2} | training)) for training in SPELLINGS} == {RELEASED_ID}
    assert run_id(spec_of({"batchSize": 2, "learningRate": 1e-3})) == "ccaa621caa"


@pytest.fixture
def released(tmp_path):
    """A job that sets neither, with its run of four steps cut back to step 2, and the metrics of all four."""
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1-classify.tar.gz", tmp_path, filter="data")
    return Run(tmp_path / "run")


def start(run, *arguments, verb="run"):
    options = ("--metrics-port", 0) if verb == "run" else ()
    return Command(verb, "job.yaml", "--output", "run", *options, *arguments, cwd=run.path.parent)


def test_a_released_run_keeps_its_settings_while_under_way_and_when_finished(released):
    log = start(released).expect(0).err
    assert "keeps its training.epochs 1 and training.learningRate 0.0002" in log
    assert "Resuming from step 2 of 4" in log
    then = list(map(json.loads, released.path.with_name("unbroken.jsonl").read_text().splitlines()))
    for name in ("loss", "learningRate"):
        assert released.column(name) == pytest.approx([line[name] for line in then], rel=1e-5)
    assert "training.learningRate: 0.0002" in (released / "model/README.md").read_text()

    before = digest(released.path)
    assert "keeps its training.epochs 1" in start(released).expect(0).err
    log = start(released, "--set", "training.learningRate=2e-4").expect(0).err
    assert ("already finished" in log, "keeps its" in log) == (True, False)
    assert digest(released.path) == before


def test_a_new_run_takes_the_new_defaults_and_refuses_a_manifest_that_spells_out_the_old(released):
    start(released, "--overwrite").expect(0)
    assert (len(released.steps), max(released.column("learningRate"))) == (80, 1e-3)
    before = digest(released.path)
    assert "already finished" in start(released).expect(0).err
    refusal = start(released, "--set", "training.learningRate=2e-4").expect(2).err
    assert "holds another run, which differs in training.epochs and training.learningRate" in refusal
    assert "differs in training.epochs:" in start(released, "--set", "training.epochs=1", verb="prepare").expect(2).err
    assert digest(released.path) == before

    log = start(released, "--overwrite", "--set", "training.learningRate=2e-4").expect(0).err
    assert (len(released.steps), max(released.column("learningRate"))) == (4, 2e-4)
    assert "One epoch is 4 steps" in log
    assert "holds another run" in start(released).expect(2).err
    (usual := released.path.parent / "runs/job").mkdir(parents=True)
    (usual / RELEASED_ID).symlink_to(released.path)
    assert "holds another run" in Command("report", "job.yaml", cwd=released.path.parent).expect(2).err
