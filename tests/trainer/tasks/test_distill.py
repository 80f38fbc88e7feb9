"""Distillation, against TRL's loss on the logits of stock models."""

import json

import numpy as np
import pytest
import torch

from kubetune_api.errors import InputError
from kubetune_trainer.data.rows import Row
from kubetune_trainer.model.variants.teacher import open_teacher
from kubetune_trainer.model.weights.linear import linear_layers, set_matrix
from kubetune_trainer.model.weights.quantization import Quantization
from tests.support.commands import Command
from tests.support.jobs import GRADIENT_STEP, TRAINING_COPY, sums
from tests.support.models import VOCABULARY_SIZE, save_tiny_model, tiny_tokenizer
from tests.support.reference import assert_stepped_by_the_gradient, stock_model

IN_FULL = {"task": "distill", "adapter": {"type": "none"}, "runtime": {"microBatchTokens": 100}}


def trl_loss(student, teacher, rows, divergence="forward", temperature=1):
    from trl.experimental.gkd import GKDTrainer

    total, tokens = 0, sum(row.supervised for row in rows)
    for row in rows:
        ids, labels = torch.tensor(row.input_ids)[None], torch.tensor(row.labels)[None, 1:]
        ours, theirs = (model(input_ids=ids).logits[:, :-1, :VOCABULARY_SIZE] for model in (student, teacher))
        beta = {"forward": 0, "reverse": 1}[divergence]
        total += GKDTrainer.generalized_jsd_loss(ours, theirs.detach(), labels, beta, temperature, "sum") / tokens
    return total


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("student", "teacher", "padding", "divergence", "temperature"),
    [
        ("llama", "mistral", (0, 0), "forward", 1),
        ("gemma3_text", "granite", (0, 8), "reverse", 2),
        ("gpt2", "bloom", (8, 0), "forward", 0.5),
    ],
)
def test_loss_and_gradients_match_trl(job, tiny, student, teacher, padding, divergence, temperature):
    student = tiny(student, vocab_size=VOCABULARY_SIZE + padding[0])
    teacher = tiny(teacher, vocab_size=VOCABULARY_SIZE + padding[1], hidden_size=48)
    settings = {"divergence": divergence, "temperature": temperature}
    evaluated = {"data": {"validation": [TRAINING_COPY]}, "evaluation": {"beforeTraining": True}}
    this = job(
        sums(4), student, teacher={"name": str(teacher)}, training=GRADIENT_STEP | settings, **evaluated, **IN_FULL
    )
    run, model = this.run(), stock_model(student)
    (loss := trl_loss(model, stock_model(teacher), this.encoded()[0], **settings)).backward()
    assert [run.steps[0]["loss"], run.evaluations[0]["loss"]] == pytest.approx([loss.item()] * 2, abs=1e-5)
    assert_stepped_by_the_gradient(model, stock_model(run / "model"))


def test_on_policy_rows_are_the_students_own_replies(job, tiny):
    """With so small a topP it samples greedily, as stock transformers can. data.maxLength cuts the longest row."""
    teacher, limit = tiny("granite"), max(row.prompt_length for row in job(sums(4)).encoded()[0]) + 3
    this = job(
        [{"prompt": row["prompt"]} for row in sums(4)],
        teacher={"name": str(teacher)},
        data={"maxLength": limit, "validation": [TRAINING_COPY]},
        evaluation={"beforeTraining": True},
        sampling={"topP": 1e-6, "maxNewTokens": 6},
        training=GRADIENT_STEP | {"onPolicyRatio": 1, "divergence": "reverse"},
        **IN_FULL,
    )
    run, model, own = this.run(), stock_model(tiny()), []
    for row in this.encoded()[0]:
        prompt, most = torch.tensor(row.input_ids[: row.prompt_length])[None], min(6, limit - row.prompt_length)
        ids = model.generate(prompt, max_new_tokens=most, do_sample=False, eos_token_id=[1, 2])[0].numpy()
        own.append(Row(ids, np.where(np.arange(len(ids)) < row.prompt_length, -100, ids)))
    assert min(row.supervised for row in own) < max(row.supervised for row in own) == 6
    (loss := trl_loss(model, stock_model(teacher), own, "reverse")).backward()
    assert [run.steps[0]["loss"], run.evaluations[0]["loss"]] == pytest.approx([loss.item()] * 2, abs=1e-5)
    assert run.steps[0]["completionTokens"] == np.mean([row.supervised for row in own])
    assert_stepped_by_the_gradient(model, stock_model(run / "model"))


def test_the_ratio_is_the_share_of_rows_that_are_sampled(job, tiny):
    """A sampled reply has one token here, and each of the data's has three."""
    rows, training = [{"prompt": str(n), "completion": "ab"} for n in range(40)], {"onPolicyRatio": 0.375}
    this = job(
        rows, task="distill", teacher={"name": str(tiny("granite"))}, sampling={"maxNewTokens": 1}, training=training
    )
    assert [(12 - tokens) / 2 for tokens in this.run().column("supervisedTokens")] == [1, 2] * 5


@pytest.mark.sampled
@pytest.mark.parametrize("setting", [{"quantization": "nf4"}, {"quantization": "int8"}, {"dtype": "bfloat16"}])
def test_a_teacher_is_held_as_its_section_says(job, tiny, setting):
    this = job(sums(4), task="distill", teacher={"name": str(tiny("granite"))} | setting)
    rows, student, teacher = this.encoded()[0], stock_model(tiny()), stock_model(tiny("granite"))
    whole, found = trl_loss(student, teacher, rows).item(), this.run().steps[0]["loss"]
    assert found != pytest.approx(whole, abs=2e-5)
    if kind := setting.get("quantization"):
        for layer in linear_layers(teacher).values():
            set_matrix(layer, Quantization(kind).round_trip(layer.weight, torch.device("cpu")), torch.float32)
    assert found == pytest.approx(trl_loss(student, teacher, rows).item(), abs=1e-5 if kind else 5e-3)


def test_plan_counts_the_teacher(job, tiny):
    teacher = tiny("granite", hidden_size=256, intermediate_size=1024)

    def planned(*settings):
        options = [part for setting in settings for part in ("--set", setting)]
        this = job(task="distill", teacher={"name": str(teacher)})
        return json.loads(Command("plan", this.path, "--json", *options).expect(0).out)["memory"]["teacher"]

    weights = 4 * stock_model(teacher).num_parameters()
    assert planned() == weights
    assert planned("teacher.quantization=nf4") < weights / 2


def test_another_vocabulary_is_refused_before_any_step(job, tmp_path):
    teacher = save_tiny_model(tmp_path / "teacher", tokenizer=tiny_tokenizer(prefix_space=True))
    this = job(task="distill", teacher={"name": str(teacher)})
    assert f"teacher.name: {teacher} has another vocabulary than the student" in this.start().expect(2).err
    assert not this.run_at().checkpoints


def test_a_teacher_that_cannot_teach_is_refused(job, tiny, vit, tmp_path):
    def refusal(teacher, **spec):
        with pytest.raises(InputError, match=r"^teacher\.name: ") as caught:
            open_teacher(job(task="distill", teacher={"name": str(teacher)}, **spec).base).load()
        return str(caught.value)

    assert "'<new>' is no token of the teacher, and token 302" in refusal(tiny(), model={"extraTokens": ["<new>"]})
    assert "takes at most 64 tokens. Set data.maxLength" in refusal(tiny("gpt2", max_position_embeddings=64))
    assert "not a causal language model" in refusal(vit)
    (save_tiny_model(tmp_path / "empty") / "model.safetensors").unlink()
    assert "has no weights that load" in refusal(tmp_path / "empty")


def test_a_document_has_no_prompt_to_sample_from(job, tiny):
    spec = {"task": "distill", "teacher": {"name": str(tiny())}}
    assert len(job([{"text": "a b"}], **spec).encoded()[0]) == 1
    with pytest.raises(InputError, match=r"line 1: the row has no prompt, which training\.onPolicyRatio needs"):
        job([{"text": "a b"}], training={"onPolicyRatio": 0.5}, **spec).encoded()
