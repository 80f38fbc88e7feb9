"""What a release stored opens in this one.

Each archive holds a tiny model, a ReLoRA job, its run directory as a kill after step 4 leaves it, and the metrics of
the same job unbroken, all written by the release that brought in that format. The run in format-1-finished has
stopped early at step 6, and exported step 2.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from kubetune_trainer.adapters import selection
from kubetune_trainer.model.forward.dropout import RowDropout, seed_device
from kubetune_trainer.runtime.seeding import derive_seed
from tests.support.commands import Command
from tests.support.jobs import Run, digest
from tests.support.reference import reply_log_probability, stock_model


def unpack(name, folder):
    shutil.unpack_archive(Path(__file__).with_name("released") / f"{name}.tar.gz", folder, filter="data")


def run_in(folder, *arguments, fault=None):
    return Command("run", "job.yaml", "--output", "run", "--metrics-port", 0, *arguments, cwd=folder, fault=fault)


def draw_the_releases_masks():
    """It drew for each layer and row from torch's generator. With those masks, every figure must be the release's."""

    def mask(dropout, input):
        info, kept = dropout._batch_info, torch.zeros_like(input)
        (name,) = (name for name in info.names.values() if derive_seed(name) == dropout._seed)
        for row, seed in zip(kept.flatten(0, -2).split(info.lengths), info.seeds, strict=True):
            seed_device(input.device, seed, name)
            row.bernoulli_(1 - dropout.p)
        return kept.bool()

    RowDropout.mask, selection.input_of = mask, lambda name: name


def resumed(name, folder):
    """The run, and the metrics that the release gave."""
    unpack(name, folder)
    assert "Resuming from step 4 of" in run_in(folder, fault=draw_the_releases_masks).expect(0).err
    return Run(folder / "run"), list(map(json.loads, (folder / "unbroken.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("name", ["format-1", "format-1-gemma3", "format-1-qwen3_5"])
def test_a_released_run_resumes_to_where_that_release_took_it(name, tmp_path):
    run, expected = resumed(name, tmp_path)
    for line, then in zip(run.metrics, expected, strict=True):
        then.pop("seconds", None)
        assert line.get("split") == then.pop("split", None)
        assert {name: line[name] for name in then} == pytest.approx(then, rel=1e-4)
    assert load_file(run / "model/model.safetensors").keys() == load_file(tmp_path / "base/model.safetensors").keys()


def test_a_released_run_resumes_with_the_tokens_of_today_and_their_reference(tmp_path):
    """Its task is dpo. Its template opens each reply with "Answer: ", which the release did not train."""
    run, expected = resumed("format-1-other-tokens", tmp_path)
    rows = list(map(json.loads, (tmp_path / "train.jsonl").read_text().splitlines()))
    tokenizer = AutoTokenizer.from_pretrained(run / "model", eos_token="<|end|>")

    def preference(folder):
        model = stock_model(folder).float()
        sides = [(row["prompt"], row[side], sign) for row in rows for side, sign in (("chosen", 1), ("rejected", -1))]
        return sum(sign * reply_log_probability(model, tokenizer, q, "Answer: " + text) for q, text, sign in sides)

    margin = 0.1 * (preference(run / "model") - preference(tmp_path / "base")) / len(rows)
    assert run.evaluations[-1]["supervisedTokens"] > expected[-1]["supervisedTokens"]
    assert run.evaluations[-1]["rewardMargin"] == pytest.approx(margin, abs=1e-4)


@pytest.fixture
def finished(tmp_path):
    """The finished run, with a file of the user's in it and an edited card."""
    unpack("format-1-finished", tmp_path)
    run = Run(tmp_path / "run")
    for file in ("job.yaml", "adapter/adapter_config.json"):
        (run / file).write_text(
            (run / file).read_text().replace(" /job\n", f" {tmp_path}\n").replace('"/job/', f'"{tmp_path}/')
        )
    (run / "model/demo.gguf").write_text("GGUF")
    (run / "model/README.md").write_text("# Mine")
    return run


def test_a_finished_released_run_opens_in_every_command_and_is_left_whole(finished, tmp_path):
    before = digest(finished.path)
    assert "is already finished" in run_in(tmp_path).expect(0).err
    assert "step 2" in Command("export", finished.path, "--output", tmp_path / "new").expect(0).out
    released, new = (load_file(folder / "model.safetensors") for folder in (finished / "model", tmp_path / "new"))
    torch.testing.assert_close(new, released)
    replies = {
        Command("generate", folder, "What is 1 plus 2?", "--max-new-tokens", 8).expect(0).out
        for folder in (finished.path, finished / "adapter", tmp_path / "new")
    }
    assert len(replies) == 1
    Command("report", finished.path, "--output", tmp_path / "report.html").expect(0)
    assert "validation at step 2: 6.11" in (tmp_path / "report.html").read_text()
    assert digest(finished.path) == before


@pytest.mark.parametrize(
    "change",
    [("--set", "export.dtype=float16"), ("--overwrite", "--set", "model.dtype=float32")],
    ids=["export", "overwrite"],
)
def test_no_file_of_a_released_export_is_deleted(finished, tmp_path, change):
    before = digest(finished / "model")
    run_in(tmp_path, *change).expect(0)
    assert (digest(finished / "model") | digest(finished / "replaced/1/model")).items() >= before.items()
    assert (finished / "model/demo.gguf").exists()
    assert finished.result["evalLoss"] == pytest.approx(6.1097, abs=1e-3)
    assert stock_model(finished / "model")
    assert "is already finished" in run_in(tmp_path, *[word for word in change if word != "--overwrite"]).expect(0).err
