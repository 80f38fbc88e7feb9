"""Scorers during training: their figures, early stopping on one, and the quality gate."""

import pytest
import torch

from kubetune_api.records import EvaluationRecord
from kubetune_api.spec.running import EarlyStopping
from kubetune_trainer.training.early_stopping import EarlyStopper
from tests.support.jobs import STEADY, TRAINING_COPY, digest
from tests.support.reference import served_prompt, stock_model

ROWS = [{"prompt": f"What is {n} plus {n}?", "completion": f"It is {2 * n}."} for n in range(1, 9)]
TRAINING = {"epochs": 12, "batchSize": 8} | STEADY
EXACT = [{"type": "exactMatch"}]


def test_figures_are_those_of_the_export_in_plain_transformers(job, tmp_path):
    (tmp_path / "score.py").write_text(
        "def size(prompt, completion, row):\n    return len(prompt + completion + row['completion'])\n"
    )
    metrics = [*EXACT, {"type": "python", "name": "size", "function": "score.py:size"}]
    evaluation = {"metrics": metrics, "metricRows": 6, "every": 99, "samples": 1}
    this = job(
        ROWS,
        adapter={"type": "none"},
        data={"validation": [TRAINING_COPY]},
        evaluation=evaluation,
        training=TRAINING | {"epochs": 30},
    )
    run, tokenizer = this.run("--processes", 2), this.base.tokenizer
    model, replies = stock_model(run / "model"), []
    for row in ROWS[:6]:
        prompt = served_prompt(tokenizer, [{"role": "user", "content": row["prompt"]}])
        output = model.generate(torch.tensor([prompt]), max_new_tokens=64)[0, len(prompt) :]
        replies.append(tokenizer.decode(output, skip_special_tokens=True))
    pairs, (line,) = list(zip(ROWS, replies, strict=False)), run.evaluations
    exact = sum(reply == row["completion"] for row, reply in pairs) / 6
    size = sum(len(row["prompt"] + reply + row["completion"]) for row, reply in pairs) / 6
    assert exact > 0
    assert line["metrics"] == pytest.approx({"exactMatch": exact, "size": size})
    assert run.result["evaluations"]["validation"]["exactMatch"] == pytest.approx(exact)
    assert [sample["generated"] for sample in line["samples"]] == replies[:1]
    worst = line["worst"][0]
    number = int(worst["where"].removeprefix("copy.jsonl, line ")) - 1
    assert (worst["generated"], worst["expected"]) == (replies[number], ROWS[number]["completion"])


def test_early_stopping_follows_a_metric_upwards():
    def line(step, **metrics):
        return EvaluationRecord(step=step, split="validation", loss=step, rows=1, supervised_tokens=1, metrics=metrics)

    settings = EarlyStopping.model_validate({"metric": "chrf", "patience": 2})
    stopper = EarlyStopper(settings, 1, 9)
    bests = [stopper.update(line(step, chrf=value)).best for step, value in enumerate([0.1, 0.5, 0.5, 0.4], 1)]
    assert (bests, stopper.best_step, stopper.should_stop) == ([True, True, False, False], 2, True)
    stopper = EarlyStopper(settings, 1, 9)
    stopper.update(line(1))
    assert stopper.missed_evaluation(1) == 1


@pytest.mark.long
def test_a_model_that_misses_a_requirement_is_kept_and_not_uploaded(job, s3):
    require = [{"metric": "loss", "atMost": 99}, {"metric": "exactMatch", "atLeast": 0.9}]
    evaluation = {"metrics": EXACT, "maxNewTokens": 4, "require": require}
    this = job(ROWS, data={"test": [TRAINING_COPY]}, evaluation=evaluation, export={"uri": "s3://corpus/gated"})
    for _ in range(2):
        this.start(env=s3.env).expect(4)
        result = this.run_at().result
        assert (result["reason"], result["evaluations"]["test"]["exactMatch"]) == ("BelowRequirement", 0)
        assert "on the test split exactMatch is 0, below 0.9" in result["message"]
        assert not s3.read("gated")
    kept = digest(this.run_at() / "model")
    assert digest(this.run("--set", "evaluation.require[1].atLeast=0", env=s3.env) / "model") == kept
    assert s3.read("gated")


def test_a_figure_that_the_held_out_rows_cannot_give_is_refused_before_training(job):
    evaluation = {"earlyStopping": {"metric": "rewardMargin"}}
    this = job(
        [row | {"label": True} for row in ROWS], task="kto", data={"validationFraction": 0.5}, evaluation=evaluation
    )
    assert "earlyStopping.metric: the validation split has one kind of row" in this.start().expect(2).err
