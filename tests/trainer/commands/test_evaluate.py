"""`kubetune evaluate` gives, from the exported files, the figures of the run and of plain transformers."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from transformers import AutoTokenizer

from kubetune_api.records import EvaluationRecord
from kubetune_trainer.commands.intervals import from_jackknife, of_means
from tests.support.commands import Command
from tests.support.encoders import illustrated
from tests.support.experts import MIXTURES
from tests.support.hub import UseHub, running_hub
from tests.support.jobs import Job, Run, pairs, sums, to_forget, write_rows
from tests.support.models import save_tiny_model, tiny_tokenizer
from tests.support.prequantized import save_prequantized
from tests.support.reference import served_prompt, stock_logits, stock_model


def evaluate(*arguments, **options):
    return json.loads(Command("evaluate", *arguments, "--json", **options).expect(0).out)


def refusal(*arguments, **options):
    return Command("evaluate", *arguments, **options).expect(2).err


def figures(run, at=-1, split="validation"):
    """Those of an evaluation in training, other than the lengths of its replies."""
    values = EvaluationRecord.model_validate([line for line in run.evaluations if line["split"] == split][at])
    own = {name: v for name, v in values.metric_values.items() if name not in ("completionTokens", "truncatedRatio")}
    return pytest.approx(own, rel=1e-4, abs=1e-5)


def reply_losses(model, tokenizer, rows):
    """Each row's summed loss, and its number of trained tokens."""
    for row in rows:
        prompt = served_prompt(tokenizer, [{"role": "user", "content": row["prompt"]}])
        reply = tokenizer.encode(row["completion"] + "<|end|>", add_special_tokens=False)
        logits = stock_logits(model, prompt + reply)[len(prompt) - 1 : -1]
        yield torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="sum").item(), len(reply)


def stock_loss(model, folder, rows):
    total, tokens = np.sum(list(reply_losses(model, AutoTokenizer.from_pretrained(folder), rows)), axis=0)
    return pytest.approx(total / tokens, rel=1e-5)


def test_a_run_gives_its_own_figures_before_and_after(tuned, tmp_path):
    exported = shutil.copytree(tuned.path, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    found = evaluate(exported, "--base")
    assert (found["base"], found["model"]) == (figures(tuned, 0), figures(tuned))
    assert found["model"]["regex"] > found["base"]["regex"]
    for name, difference in found["difference"].items():
        assert difference["value"] == pytest.approx(found["model"][name] - found["base"][name])
        assert name == "perplexity" or difference["low"] < difference["value"] <= difference["high"]
    assert found["difference"]["perplexity"]["low"] is None
    assert found["difference"]["loss"]["high"] < 0


def test_its_adapter_gives_them_too_in_a_table(tuned):
    header, *lines = Command("evaluate", tuned / "adapter").expect(0).out.splitlines()
    expected = EvaluationRecord.model_validate(tuned.evaluations[-1]).metric_values
    assert header.split() == ["model"]
    assert {name: float(value) for name, value in map(str.split, lines)} == pytest.approx(
        {name: expected[name] for name in ("loss", "perplexity", "chrf", "regex", "python")}, rel=1e-3
    )


def test_a_classifier_gives_its_own_figures(classifier):
    found = evaluate(classifier.path, "--base")
    assert (found["base"], found["model"]) == (figures(classifier, 0), figures(classifier))
    assert all(difference["low"] <= difference["high"] for difference in found["difference"].values())


JUDGED = [row | {"label": number % 3 > 0} for number, row in enumerate(sums(12))]
DRAWN = {"validationFraction": 0.5}
SCORED = {"metrics": [{"type": "chrf"}], "maxNewTokens": 4}
CASES = {
    "dpo": (pairs(12), {"task": "dpo"}),
    "orpo": (pairs(12), {"task": "dpo", "training": {"preferenceLoss": "orpo"}}),
    "kto": (JUDGED, {"task": "kto", "evaluation": SCORED}),
    "npo": (to_forget(12), {"task": "npo"}),
    "grpo": (
        [{"prompt": row["prompt"]} for row in sums(8)],
        {
            "task": "grpo",
            "rewards": [{"type": "regex", "pattern": "[a-f]", "weight": 2}],
            "sampling": {"generations": 4, "maxNewTokens": 4},
        },
    ),
    "pretrain": ([{"text": row["prompt"]} for row in sums(30)], {"task": "pretrain", "data": {"maxLength": 16}}),
    "alpaca": (sums(12), {"data": {"template": "alpaca", "instruction": "Add.", "testFraction": 0.5}}),
    "chatml": (sums(12), {"data": {"template": "chatml"}, "export": {"merged": False}}),
    "relora": (sums(12), {"relora": {"every": 1}, "adapter": {"type": "mora"}, "export": {"merged": False}}),
    "experts": (sums(12), {"evaluation": SCORED, "export": {"merged": False}}),
    "fp8": (sums(12), {"evaluation": SCORED, "export": {"merged": False}}),
    "images": (illustrated(sums(8)), {"data": {"columns": {"image": "images"}}, "export": {"merged": False}}),
}


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_run_gives_its_own_figures(job, request, tiny, tmp_path, case):
    rows, spec = CASES[case]
    spec = spec | {"data": DRAWN | spec.get("data", {}), "training": {"maxSteps": 2} | spec.get("training", {})}
    spec["evaluation"] = {"beforeTraining": True} | spec.get("evaluation", {})
    bases = {
        "images": lambda: request.getfixturevalue("vlm"),
        "experts": lambda: tiny("mixtral", **MIXTURES["mixtral"]),
        "fp8": lambda: save_prequantized(tmp_path / "base", "fp8"),
    }
    run = job(rows, bases.get(case, tiny)(), **spec).run()
    found = evaluate(run.path, "--base", "--split", "validation")
    assert (found["base"], found["model"]) == (figures(run, 0), figures(run))
    if case == "alpaca":
        assert evaluate(run.path) == {"model": figures(run, split="test")}
        write_rows(run.path.parent / "train.jsonl", rows[1:])
        assert "train.jsonl has changed since the run, so the share that it held out" in refusal(run.path)


@pytest.mark.sampled
@pytest.mark.parametrize("field", ["adapter.from", "training.continueFrom", "model.fromJob"])
def test_the_base_is_the_model_that_the_run_started_from(job, tmp_path, field):
    this = job(data=DRAWN)
    Command("run", this.path, "--metrics-port", 0, cwd=tmp_path).expect(0)
    (first,) = tmp_path.glob("runs/job/*")
    this.path.write_text(this.path.read_text().replace("name: job", "name: later"))
    start = {"adapter.from": first / "adapter", "training.continueFrom": first, "model.fromJob": "job"}[field]
    changes = [f"{field}={start}", *["model.name=null"] * (field == "model.fromJob")]
    later = this.run(*(f"--set={change}" for change in changes), cwd=tmp_path)
    found = evaluate(later.path, "--base")
    assert (found["base"], found["model"]) == (figures(Run(first)), figures(later))


@pytest.mark.long
def test_a_continued_run_is_measured_against_the_first_runs_reference(job):
    this = job(pairs(12), task="dpo", data=DRAWN)
    first = this.run(output="first")
    later = this.run(f"--set=training.continueFrom={first.path}")
    found = evaluate(later.path, "--base")
    assert (found["base"], found["model"]) == (figures(first), figures(later))


@pytest.mark.long
def test_a_student_of_prompts_alone_has_its_metrics(job, tiny):
    spec = {"task": "distill", "teacher": {"name": str(tiny())}, "training": {"onPolicyRatio": 1}, "data": DRAWN}
    spec |= {"sampling": {"maxNewTokens": 3}, "evaluation": {"metrics": [{"type": "regex", "pattern": "[a-m]"}]}}
    run = job([{"prompt": row["prompt"]} for row in sums(12)], **spec).run()
    assert evaluate(run.path)["model"] == run.evaluations[-1]["metrics"]


@pytest.mark.long
def test_a_student_is_measured_without_its_teacher(job, tiny, tmp_path):
    teacher = shutil.copytree(tiny(), tmp_path / "teacher")
    held_out = {"validation": [{"path": write_rows(tmp_path / "held.jsonl", rows := sums(3, seed=1)).name}]}
    run = job(task="distill", teacher={"name": "teacher"}, data=held_out).run()
    shutil.rmtree(teacher)
    assert evaluate(run.path)["model"]["loss"] == stock_loss(stock_model(run / "model"), tiny(), rows)


@pytest.mark.long
def test_a_model_and_another_programs_adapter_on_the_hub(tiny, tmp_path):
    rows, base = sums(260), stock_model(tiny())
    data = write_rows(tmp_path / "rows.jsonl", rows)
    before = np.array(list(reply_losses(base, tiny_tokenizer(), rows)))
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = "acme/base"
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    after = np.array(list(reply_losses(adapted, tiny_tokenizer(), rows)))
    merged = shutil.copytree(tiny(), tmp_path / "merged")
    adapted.merge_and_unload().save_pretrained(merged)
    (merged / "README.md").write_text("---\nbase_model: acme/base\n---\n")

    gains, tokens = after[:, 0] - before[:, 0], after[:, 1]
    draws = np.random.default_rng(0).integers(len(rows), size=(4000, len(rows)))
    low, high = np.percentile(gains[draws].sum(1) / tokens[draws].sum(1), [2.5, 97.5])
    with running_hub() as hub:
        for name, folder in {"base": tiny(), "adapter": tmp_path / "adapter", "merged": merged}.items():
            hub.push(f"acme/{name}", folder)
        on_hub = {"fault": UseHub(hub.url, tmp_path / "cache")}
        for name, count in {"acme/merged": 3, "acme/adapter": len(rows)}.items():
            found = evaluate(name, "--data", f"{{path: {data}, maxRows: {count}}}", "--base", **on_hub)
            for side, losses in {"base": before[:count], "model": after[:count]}.items():
                assert found[side]["loss"] == pytest.approx(losses[:, 0].sum() / losses[:, 1].sum(), rel=1e-5)
        interval = found["difference"]["loss"]
        assert (interval["low"], interval["high"]) == pytest.approx((low, high), abs=0.1 * (high - low))
        assert "its card names no base_model" in refusal("acme/base", "--data", data, "--base", **on_hub)
        assert "acme/none is no folder, and no model" in refusal("acme/none", "--data", data, **on_hub)


def test_any_model_on_a_file_of_any_format(tiny, tmp_path):
    rows = [{"prompt": "Café?", "completion": "1,200"}, *sums(3)]
    lines = "".join(f"{row['prompt']};{row['completion']}\n" for row in rows)
    (tmp_path / "rows.csv").write_text(f"Q;A\n{lines}", encoding="cp1252")
    (tmp_path / "score.py").write_text("def asks(prompt, completion, row):\n    return prompt == row['Q'] == 'Café?'")
    source = "{path: rows.csv, encoding: cp1252, columns: {prompt: Q, completion: A}}"
    metrics = ("--metric", "exactMatch", "--metric", "python=score.py:asks", "--max-new-tokens", 2)
    found = evaluate(tiny(), "--data", source, *metrics, cwd=tmp_path)["model"]
    assert found["loss"] == stock_loss(stock_model(tiny()), tiny(), rows)
    assert (found["exactMatch"], found["asks"]) == (0, 0.25)


@pytest.mark.sampled
@pytest.mark.parametrize("case", ["usual names", "pairs", "bfloat16", "no template"])
def test_a_file_is_read_in_whichever_way_it_fits(tuned, tmp_path, case):
    rows, model = sums(4), tuned / "model"
    given = (
        [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "no"} for r in rows]
        if case == "pairs"
        else rows
    )
    arguments = ["--data", write_rows(tmp_path / "rows.jsonl", given), "--set", "data.instruction=null"]
    expected = stock_loss(stock_model(model), model, rows)
    if case == "no template":
        base = save_tiny_model(tmp_path / "base", tokenizer=tiny_tokenizer(None))
        run = Job(tmp_path / "job", base, data={"validation": [{"path": "../rows.jsonl"}]}).run()
        assert evaluate(shutil.copytree(run / "model", tmp_path / "moved"), *arguments) == {"model": figures(run)}
    elif case == "bfloat16":
        loss = evaluate(tuned / "adapter", *arguments, "--set", "model.dtype=bfloat16")["model"]["loss"]
        assert loss != expected
        assert loss == pytest.approx(expected.expected, rel=0.03)
    else:
        assert evaluate(model, *arguments)["model"]["loss"] == expected


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (None, ["--split", "test"], "the job has no test rows"),
        (None, ["--data", "none.jsonl"], "--data: there is no file"),
        (None, ["--metric", "bleu"], "--metric bleu: type: Input should be 'exactMatch'"),
        (None, ["--metric", "regex"], "type regex needs a pattern"),
        (None, ["--set", "training.seed=1"], "--set training.seed: this command takes only"),
        (None, ["--set", "data.maxLength=x"], "--set data.maxLength: Input should be"),
        ([{"x": "a"}], [], "rows.jsonl, line 1: there is no column 'q'"),
        ([{"prompt": "a"}], ["--metric", "chrf"], "line 1: --metric chrf: chrf compares with the row's own reply"),
        ([{"prompt": "a"}], ["--set", "evaluation.metrics=[]"], "the rows have no replies, and so no loss"),
        ([{"text": "a", "label": "toast"}], [], "rows.jsonl, line 1: the model has no label 'toast'"),
        ([{"text": "a", "label": "ham"}], ["--metric", "chrf"], "a classifier writes no reply"),
    ],
)
def test_bad_input_is_named(tuned, classifier, tmp_path, rows, arguments, message):
    data = ["--data", write_rows(tmp_path / "rows.jsonl", rows)] if rows else []
    assert message in refusal((classifier if rows and "label" in rows[0] else tuned).path, *data, *arguments)


def test_the_interval_of_scores_is_students():
    """Cushny and Peebles's hours of sleep, for which R's paired t.test gives 0.7001142 to 2.4598858."""
    first = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
    second = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
    assert of_means(second, first) == pytest.approx((1.58, 0.7001142, 2.4598858), abs=1e-5)
    assert from_jackknife(0, np.array([-1.0, 1.0])).high == pytest.approx(12.706, abs=1e-3)
    assert of_means(second[:1], first[:1]) == (pytest.approx(1.2), None, None)


@pytest.mark.parametrize("rows", [5, 30, 300])
@pytest.mark.parametrize(("won", "lost"), [(0.05, 0.05), (0.3, 0.1), (0.9, 0.0)])
def test_the_interval_of_right_and_wrong_replies_covers_the_truth(rows, won, lost):
    draws = np.random.default_rng(0).choice([1, -1, 0], (400, rows), p=[won, lost, 1 - won - lost])
    intervals = np.array([of_means((gains > 0) * 1.0, (gains < 0) * 1.0) for gains in draws])
    assert np.mean((intervals[:, 1] <= won - lost) & (won - lost <= intervals[:, 2])) >= 0.92


def test_an_error_in_a_scorer_names_the_flag_that_gave_it(tiny, tmp_path):
    write_rows(tmp_path / "rows.jsonl", sums(2))
    (tmp_path / "score.py").write_text("def short(reply):\n    return 0")
    command = Command("evaluate", tiny(), "--data", "rows.jsonl", "--metric", "python=score.py:short", cwd=tmp_path)
    assert "error: --metric python=score.py:short: " in command.expect(2).err
