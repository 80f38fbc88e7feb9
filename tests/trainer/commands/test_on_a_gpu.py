"""`evaluate` and `predict` on a GPU against the CPU. `make gpu` runs these."""

import json

import pytest

from tests.support import gpus
from tests.support.commands import Command
from tests.support.jobs import labelled, write_rows

pytestmark = gpus.MARKS


def test_an_adapter_and_its_base_evaluate_as_on_the_cpu(tuned):
    def figures(*options, gpu):
        command = Command("evaluate", tuned / "adapter", "--base", "--json", *options, gpu=gpu)
        return json.loads(command.expect(0).out)

    expected, wide, narrow = figures(gpu=False), figures(gpu=True), figures("--set", "model.dtype=bfloat16", gpu=True)
    for side in ("base", "model"):
        assert wide[side] == pytest.approx(expected[side], rel=1e-3)
        assert narrow[side]["loss"] == pytest.approx(expected[side]["loss"], rel=0.03)


def test_a_classifier_predicts_as_on_the_cpu(classifier, tmp_path):
    def scores(gpu):
        output = tmp_path / f"{gpu}.out"
        Command("predict", classifier.path, rows, "--output", output, gpu=gpu).expect(0)
        return [share for line in output.read_text().splitlines() for share in json.loads(line)["scores"].values()]

    rows = write_rows(tmp_path / "rows.jsonl", labelled(4))
    assert scores(gpu=True) == pytest.approx(scores(gpu=False), abs=1e-4)
