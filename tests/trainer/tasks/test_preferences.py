"""DPO and the other losses for pairs, against TRL."""

import json
import math
import shutil
import signal

import datasets
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

from kubetune_api.errors import InputError
from tests.support.commands import Command
from tests.support.faults import MidReference, MidStep, power_cut, terminate_this_process
from tests.support.jobs import GRADIENT_STEP, STEADY, pairs, write_rows
from tests.support.reference import assert_stepped_by_the_gradient, stock_loss, stock_model


@pytest.mark.parametrize(("kind", "beta", "at_first"), [("sigmoid", 0.02, math.log(2)), ("ipo", 5, 0.01)])
def test_loss_and_gradients_match_trl(job, tiny, tmp_path, kind, beta, at_first):
    """At the second step, where the model is no longer its reference."""
    import trl

    training, rows = GRADIENT_STEP | {"preferenceLoss": kind, "beta": beta}, pairs(4)
    this = job(rows, task="dpo", adapter={"type": "none"}, training=training, runtime={"microBatchTokens": 150})
    one, two = this.run(output="one"), this.run("--set", "training.epochs=2", output="two")

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = [{key: [{"role": roles[key], "content": text}] for key, text in row.items()} for row in rows]
    tokenizer = this.base.tokenizer
    # TRL trains the line break after the end of a turn, which no model ever writes.
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "<|end|>\n", "<|end|>{{ '\\n' * (message.role == 'user') }}"
    )
    settings = {"use_cpu": True, "bf16": False, "report_to": "none"}
    trainer = trl.DPOTrainer(
        stock_model(one / "model"),
        stock_model(tiny()),
        trl.DPOConfig(str(tmp_path / "trl"), loss_type=kind, beta=beta, **settings),
        train_dataset=datasets.Dataset.from_list(chats),
        processing_class=tokenizer,
    )
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    theirs, ours = trainer._metrics["train"], two.steps[1]
    assert two.column("loss") == pytest.approx([at_first, loss.item()], abs=1e-5)
    assert ours["rewardMargin"] == pytest.approx(theirs["rewards/margins"][0], abs=1e-5, rel=1e-5)
    assert ours["rewardAccuracy"] == theirs["rewards/accuracies"][0]
    assert_stepped_by_the_gradient(trainer.model, stock_model(two / "model"))


def pairs_for_trl(rows):
    """Our tokens, as the trainers of SimPO and ORPO take them."""
    batch = {}
    for name, sides in {"chosen": rows, "rejected": [row.rejected for row in rows]}.items():
        ids, labels = ([torch.tensor(getattr(side, key)) for side in sides] for key in ("input_ids", "labels"))
        batch[f"{name}_input_ids"] = pad_sequence(ids, True, 1)
        batch[f"{name}_attention_mask"] = pad_sequence(list(map(torch.ones_like, ids)), True)
        batch[f"{name}_labels"] = pad_sequence(labels, True, -100)
    return batch


@pytest.mark.parametrize("kind", ["simpo", "orpo"])
def test_a_loss_with_no_reference_matches_trl(job, tiny, tmp_path, kind):
    from trl.experimental import cpo, orpo

    training = GRADIENT_STEP | {"preferenceLoss": kind} | ({"simpoGamma": 0.7} if kind == "simpo" else {"beta": 0.6})
    this = job(pairs(4), task="dpo", adapter={"type": "none"}, training=training, runtime={"microBatchTokens": 150})
    run, (rows, tokenizer), model = this.run(fault=MidReference(1, power_cut)), this.encoded(), stock_model(tiny())
    assert not list(run.path.glob("checkpoints/*/reference.safetensors"))

    settings = {"output_dir": str(tmp_path / "trl"), "use_cpu": True, "bf16": False, "report_to": "none"}
    data = {"train_dataset": datasets.Dataset.from_list(pairs(1)), "processing_class": tokenizer}
    if kind == "simpo":
        config = cpo.CPOConfig(loss_type="simpo", cpo_alpha=0, beta=2, simpo_gamma=0.7, **settings)
        loss, theirs = cpo.CPOTrainer(model, config, **data).get_batch_loss_metrics(model, pairs_for_trl(rows))
    else:  # TRL's cross-entropy term also trains the prompt, so that term is the plain one of sft.
        trainer = orpo.ORPOTrainer(model, orpo.ORPOConfig(beta=0.6, **settings), **data)
        terms = trainer.odds_ratio_loss(*trainer.concatenated_forward(model, pairs_for_trl(rows))[:2])[0]
        loss, theirs = (
            stock_loss(model, rows) - terms.mean(),
            trainer.get_batch_loss_metrics(model, pairs_for_trl(rows))[1],
        )
    loss.backward()
    ours = [run.steps[0][name] for name in ("loss", "rewardMargin", "rewardAccuracy")]
    assert ours == pytest.approx([loss.item(), theirs["rewards/margins"], theirs["rewards/accuracies"]], abs=1e-5)
    assert_stepped_by_the_gradient(model, stock_model(run / "model"))


def test_the_margin_rises_on_real_pairs(job, test_data, tmp_path):
    source = {"path": str(test_data / "gsm8k-preferences.jsonl"), "maxRows": 40}
    copy = {"path": str(shutil.copy(source["path"], tmp_path)), "maxRows": 8}
    this = job(task="dpo", data={"train": [source], "validation": [copy]}, training=STEADY)
    run = this.run("--set", "evaluation.beforeTraining=true", "--set", "training.epochs=2")
    before, *_, after = run.evaluations
    assert (before["rewardMargin"], before["loss"]) == pytest.approx((0, math.log(2)), abs=1e-5)
    assert after["rewardMargin"] > 0.5
    assert after["rewardAccuracy"] >= 0.75


def test_the_reference_is_the_starting_adapter_and_never_changes(job):
    earlier = job().run(output="earlier")
    this = job(
        pairs(8),
        task="dpo",
        adapter={"from": str(earlier / "adapter")},
        relora={"every": 2},
        training={"epochs": 3},
        checkpoint={"every": 1, "keep": 9},
    )
    this.start(fault=MidStep(4, power_cut)).expect(-signal.SIGKILL)
    run = this.run()
    assert (run.steps[0]["loss"], run.steps[0]["rewardMargin"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    first, *later = (load_file(path) for path in sorted(run.path.glob("checkpoints/*/reference.safetensors")))
    assert (len(first["values"]), len(later)) == (16, 6)
    assert all(torch.equal(first["values"], other["values"]) for other in later)


def test_a_stop_while_the_reference_is_taken_keeps_what_is_done(job):
    this = job(pairs(12), task="dpo")
    this.start(fault=MidReference(5, terminate_this_process)).expect(75)
    assert len(load_file(this.run_at() / "checkpoints/step-00000000/reference.safetensors")["values"]) == 16
    assert this.run(fault=MidReference(5, power_cut)).outcome == this.run(output="unbroken").outcome


def test_whole_conversations_give_the_same_pair_as_a_prompt_and_two_replies(job, tmp_path):
    def chat(reply):
        return [{"role": "user", "content": "a"}, {"role": "assistant", "content": reply}]

    write_rows(tmp_path / "chats.jsonl", [{"chosen": chat("b"), "rejected": chat("c")}])
    sources = [{"path": "train.jsonl"}, {"path": "chats.jsonl"}]
    this = job([{"prompt": "a", "chosen": "b", "rejected": "c"}], task="dpo", data={"train": sources})
    plain, whole = map(json.loads, Command("preview", this.path, "--json").expect(0).out.splitlines())
    assert plain | {"row": 1} == whole
    assert this.base.tokenizer.decode([label for label in plain["rejected"]["labels"] if label >= 0]) == "c<|end|>"


def test_a_pair_with_one_side_past_the_limit_is_dropped(job):
    asked = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"prompt": "7" * length, "chosen": "b", "rejected": "c"} for length in (1, 40)]
    assert len(job(rows, task="dpo", data={"maxLength": 16}).encoded()[0]) == 1
    with pytest.raises(InputError, match="line 1: the chosen and the rejected conversation must be the same up to"):
        job([{"chosen": asked, "rejected": [asked[0] | {"content": "z"}, asked[1]]}], task="dpo").encoded()
