"""A run whose metrics or requirements change is judged again, and never trained again."""

import json
import shutil

import pytest

from kubetune_api.records import Report
from kubetune_trainer.launcher import outcomes
from tests.support.faults import MidStep, power_cut, terminate_the_command
from tests.support.jobs import STEADY, TRAINING_COPY, digest

ROWS = [{"prompt": f"What is {n} plus {n}?", "completion": f"It is {2 * n}."} for n in range(4)]
DATA = {"validation": [TRAINING_COPY]}
MINE = {"metrics": [{"type": "python", "name": "mine", "function": "score.py:mine"}], "maxNewTokens": 2}
NO_STEP = {"fault": MidStep(1, power_cut)}


def score(folder, value):
    (folder / "score.py").write_text(f"def mine(prompt, completion, row):\n    return {value}\n")


def evaluation(**settings):
    return "--set", f"evaluation={json.dumps(settings)}"


def test_a_gate_and_a_metric_that_come_later_are_honoured(job, tmp_path):
    this = job(ROWS, data=DATA, training=STEADY)
    weights = digest(this.run() / "model")["model.safetensors"]
    this.start(*evaluation(require=[{"metric": "loss", "atMost": 0.1}]), **NO_STEP).expect(4)
    assert this.run_at().result["reason"] == "BelowRequirement"

    gated = evaluation(**MINE, require=[{"metric": "mine", "atLeast": 0.5}])
    score(tmp_path, "1 / 0")
    files = digest(this.run_at().path)
    assert "ZeroDivisionError" in this.start(*gated, **NO_STEP).expect(2).err
    after = digest(this.run_at().path)
    assert all(after[name] == files[name] for name in ("run.json", "job.yaml", "metrics.jsonl"))
    score(tmp_path, 0.25)
    assert "mine is 0.25, below 0.5" in this.start(*gated, **NO_STEP).expect(4).err
    score(tmp_path, 0.75)
    run = this.run(*gated, **NO_STEP)
    assert run.result["evaluations"]["validation"]["mine"] == 0.75
    assert run.evaluations[-1]["metrics"] == {"mine": 0.75}
    assert "mine: 0.75" in (run / "model/README.md").read_text()
    assert (run.column("step"), digest(run / "model")["model.safetensors"]) == ([1], weights)

    shutil.rmtree(run / "checkpoints")
    (tmp_path / "score.py").unlink()
    assert "already finished" in this.start(*evaluation(**MINE)).expect(0).err


@pytest.mark.long
def test_the_best_step_is_the_one_that_is_scored_again(job):
    """At this rate the loss soon rises."""
    stopping = {"every": 1, "earlyStopping": {"patience": 1}}
    this = job(ROWS, data=DATA, training=STEADY | {"epochs": 20, "learningRate": 0.3}, evaluation=stopping)
    result, scored = this.run().result, evaluation(**stopping, metrics=[{"type": "chrf"}], maxNewTokens=8)
    assert result["bestStep"] < result["steps"]
    again, fresh = this.run(*scored, **NO_STEP), this.run(*scored, output="fresh")
    assert again.result["evaluations"] == fresh.result["evaluations"]
    assert digest(again / "model") == digest(fresh / "model")


def test_an_edited_scorer_refuses_a_resume_only_where_early_stopping_follows_it(job, tmp_path):
    this = job(ROWS, data=DATA, training={"epochs": 3}, evaluation=MINE | {"earlyStopping": {"metric": "mine"}})
    score(tmp_path, 1)
    this.start(fault=MidStep(2, terminate_the_command)).expect(75)
    score(tmp_path, 2)
    assert "earlyStopping follows mine, and step 1 was not scored with" in this.start().expect(2).err
    assert [line["metrics"]["mine"] for line in this.run(*evaluation(**MINE)).evaluations] == [1, 2, 2]


def test_a_result_with_every_metric_fits_a_termination_message():
    figures = {"loss": 1 / 3} | {f"{'m' * 60}{number}": 1 / 3 for number in range(32)}
    report = Report(evaluations={"validation": figures, "test": figures})
    result = outcomes.for_the_scheduler(outcomes.failed(report, ValueError("x" * 5000)))
    assert len(result.to_json()) <= 4096
    assert result.evaluations["test"]["loss"] == 1 / 3
