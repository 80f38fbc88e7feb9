"""A step's loss and gradients, against stock transformers and peft."""

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, get_scheduler

from kubetune_api.errors import InputError
from kubetune_trainer.adapters.layer import AdapterInit
from kubetune_trainer.adapters.lora import LoraLinear
from kubetune_trainer.data.rows import Row
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.kernels import cross_entropy
from kubetune_trainer.tasks.sft import NextTokenLoss
from tests.support.jobs import GRADIENT_STEP, sums
from tests.support.models import ARCHITECTURES, save_tiny_model
from tests.support.reference import stock_logits, stock_loss, stock_model

PADDED = {"bloom", "lfm2", "mamba"}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "tokens"),
    [(name, 70) for name in ARCHITECTURES]
    + [(name, tokens) for name in ("llama", "qwen2", "gpt2", "mistral") for tokens in (1, 10_000)],
)
def test_loss_and_gradients_of_every_weight(job, tiny, architecture, tokens):
    this = job(
        sums(5),
        tiny(architecture),
        adapter={"type": "none"},
        training=GRADIENT_STEP | {"batchSize": 5},
        runtime={"microBatchTokens": tokens},
    )
    command, run = this.start().expect(0), this.run_at()
    assert ("Rows are padded" in command.err) == (architecture in PADDED)

    reference = stock_model(tiny(architecture))
    loss = stock_loss(reference, this.encoded()[0])
    loss.backward()
    assert run.column("loss") == pytest.approx([loss.item()], abs=1e-5)
    after = dict(stock_model(run / "model").named_parameters())
    for name, before in reference.named_parameters():
        assert_same(before - after[name], before.grad)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    assert run.column("gradNorm") == pytest.approx([norm.item()], rel=1e-5)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2", "mistral"])
def test_loss_and_gradients_of_lora(job, tiny, architecture):
    """The second step, since A has no gradient while B is zero."""
    this = job(sums(4), tiny(architecture), training=GRADIENT_STEP, runtime={"microBatchTokens": 70})
    one, two = this.run(output="one"), this.run("--set", "training.epochs=2", output="two")

    reference = peft.PeftModel.from_pretrained(stock_model(tiny(architecture)), one / "adapter", is_trainable=True)
    loss = stock_loss(reference, this.encoded()[0])
    loss.backward()
    assert two.column("loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    after = load_file(two / "adapter/adapter_model.safetensors")
    trained = {name.replace(".default", ""): p for name, p in reference.named_parameters() if p.requires_grad}
    assert trained.keys() == after.keys()
    for name, before in trained.items():
        assert before.grad.abs().max() > 1e-4
        assert_same(before - after[name], before.grad)


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_a_whole_run_follows_a_plain_training_loop(job, tiny, schedule):
    training = {"epochs": 2, "schedule": schedule, "warmupSteps": 2, "weightDecay": 0.1, "labelSmoothing": 0.1}
    training |= {"maxGradNorm": 0.5, "betas": [0.8, 0.9], "epsilon": 1e-4}
    this = job(adapter={"type": "none"}, data={"shuffle": False}, training=training)
    run, (rows, _) = this.run(), this.encoded()

    model = stock_model(tiny())
    decayed = [parameter for name, parameter in model.named_parameters() if "norm" not in name]
    spared = [parameter for name, parameter in model.named_parameters() if "norm" in name]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": spared, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.8, 0.9), eps=1e-4)
    scheduler = get_scheduler(schedule, optimizer, num_warmup_steps=2, num_training_steps=6)
    for line, batch in zip(run.steps, [rows[:4], rows[4:8], rows[8:]] * 2, strict=True):
        loss = stock_loss(model, batch, label_smoothing=0.1)
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert line["learningRate"] == pytest.approx(scheduler.get_last_lr()[0])
        assert line["tokens"] == sum(len(row.input_ids) for row in batch)
        assert line["supervisedTokens"] == sum((row.labels != -100).sum() for row in batch)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_same(dict(stock_model(run / "model").named_parameters()), dict(model.named_parameters()))


def test_the_schedule_ends_at_its_floor(job):
    training = {"maxSteps": 4, "schedule": "linear", "warmupRatio": 0.5, "minLearningRateRatio": 0.5}
    assert job(training=training).run().column("learningRate") == pytest.approx([0, 0.005, 0.01, 0.0075])


def rows_of(*tokens):
    return [Row(np.array(ids), np.array(ids)) for ids in tokens]


def decoder_of(folder):
    return DecoderRunner(AutoModelForCausalLM.from_pretrained(folder), torch.float32)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral"])
@torch.no_grad()
def test_rows_end_to_end_do_not_see_each_other(tiny, architecture):
    decoder, second = decoder_of(tiny(architecture)), list(range(20, 32))
    one, other = (decoder.hidden_states(rows_of(first, second))[3:] for first in ([7, 8, 9], [7, 99, 9]))
    assert not decoder.padded
    assert torch.equal(one, other)
    assert_same(decoder.head.logits(one), stock_logits(stock_model(tiny(architecture)), second))


@torch.no_grad()
def test_a_window_that_the_model_does_not_pass_to_its_attention_still_applies(tmp_path):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    window = {"use_sliding_window": True, "sliding_window": 5, "shared_expert_intermediate_size": 8}
    folder, row = save_tiny_model(tmp_path, "qwen2_moe", **experts, **window), list(range(20, 40))
    decoder = decoder_of(folder)
    assert not decoder.padded
    assert_same(decoder.head.logits(decoder.hidden_states(rows_of(row))), stock_logits(stock_model(folder), row))


def test_the_head_sees_only_supervised_positions_a_chunk_at_a_time(job, tiny, monkeypatch):
    this, decoder, seen = job(), decoder_of(tiny()), []
    rows, _ = this.encoded()
    monkeypatch.setitem(cross_entropy.LOGITS_PER_CHUNK, "cpu", 7 * decoder.head.layer.out_features)
    monkeypatch.setattr(
        cross_entropy, "linear", lambda x, *weights: seen.append(len(x)) or torch.nn.functional.linear(x, *weights)
    )
    supervised = sum(int((row.labels != -100).sum()) for row in rows)
    NextTokenLoss(this.base).loss(decoder, rows, torch.full([len(rows)], 1 / supervised))[0].backward()
    assert (sum(seen), max(seen)) == (supervised, 7)

    reference = stock_model(tiny())
    stock_loss(reference, rows).backward()
    assert_same([p.grad for p in decoder.model.parameters()], [p.grad for p in reference.parameters()])


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a causal language model"):
        decoder_of(save_tiny_model(tmp_path, "bert", initializer_range=0.5))


def test_bfloat16_stays_close_to_float32_and_keeps_trained_weights_in_float32(job):
    for adapter in ("lora", "none"):
        this = job(adapter={"type": adapter}, training={"learningRate": 1e-3})
        exact, rough = this.run(output=adapter), this.run("--set", "model.dtype=bfloat16", output=f"{adapter}-16")
        assert rough.column("loss") == pytest.approx(exact.column("loss"), abs=0.02)
        assert rough.column("loss") != exact.column("loss")
        saved = load_file(rough / "checkpoints/step-00000003/weights.safetensors")
        assert {tensor.dtype for tensor in saved.values()} == {torch.float32}
        assert {tensor.dtype for tensor in load_file(rough / "model/model.safetensors").values()} == {torch.bfloat16}


def test_an_update_below_the_rounding_of_bfloat16_still_counts(job):
    torch.manual_seed(0)
    layer = LoraLinear(torch.nn.Linear(64, 64, bias=False).bfloat16(), job().manifest.spec.adapter)
    layer.reset(AdapterInit(torch.Generator()))
    x = torch.randn(4096, 64).bfloat16()
    with torch.no_grad():
        before = layer(x).float()
        layer.lora_B.normal_(std=2e-5)
        update = layer.scale * x.float() @ layer.lora_A.T @ layer.lora_B.T
        ours, added_afterwards = layer(x).float() - before, (before + update).bfloat16().float() - before
    assert (ours * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)
    assert (added_afterwards * update).sum() / update.square().sum() < 0.5
