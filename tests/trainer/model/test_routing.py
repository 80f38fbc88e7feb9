"""The balancing loss and the experts' load, against transformers on one row at a time."""

import json

import numpy as np
import pytest
import torch

from kubetune_trainer.data.rows import Row, sequences_of
from kubetune_trainer.model.forward.decoder import DecoderRunner
from tests.support.experts import MIXTURES
from tests.support.jobs import GRADIENT_STEP, labelled, pairs, sums
from tests.support.reference import assert_same_metrics, assert_stepped_by_the_gradient, stock_loss, stock_model

pytestmark = pytest.mark.sampled

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
FULL = {"adapter": {"type": "none"}, "training": GRADIENT_STEP}


def stock_balancing_loss(model, sequences):
    return torch.stack([model(torch.tensor(one.input_ids)[None]).aux_loss for one in sequences]).mean()


def stock_load(model, sequences):
    counts = {layer.mlp.experts: 0 for layer in model.model.layers if hasattr(layer.mlp, "experts")}

    def count(experts, arguments):
        counts[experts] += arguments[1].flatten().bincount(minlength=experts.num_experts)

    for experts in counts:
        experts.register_forward_pre_hook(count)
    for sequence in sequences:
        model(torch.tensor(sequence.input_ids)[None])
    loads = torch.stack(list(counts.values())).double()
    return {
        "expertLoad": (loads.amax(1) / loads.mean(1)).mean().item(),
        "idleExperts": (loads == 0).double().mean().item(),
    }


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_the_loss_and_its_gradient_are_the_mean_of_transformers_over_the_rows(job, tiny, architecture):
    base = tiny(architecture, **MIXTURES[architecture], **BALANCED)
    this = job(sums(4), base, **FULL)
    run, rows, reference = this.run(), this.encoded()[0], stock_model(base)
    balancing = stock_balancing_loss(reference, rows)
    (loss := stock_loss(reference, rows) + 0.5 * balancing).backward()
    assert run.column("loss") == pytest.approx([loss.item()], abs=1e-5)
    assert run.column("metrics") == [pytest.approx({"routerLoss": balancing.item()} | stock_load(reference, rows))]
    assert_stepped_by_the_gradient(reference, stock_model(run / "model"))


def test_a_model_with_no_such_loss_reports_its_load(job, tiny):
    base = tiny("deepseek_v3", **MIXTURES["deepseek_v3"])
    this = job(sums(4), base)
    assert this.run().column("metrics") == [pytest.approx(stock_load(stock_model(base), this.encoded()[0]))]


def test_a_pair_takes_the_mean_of_its_sides(job, tiny):
    base = tiny("mixtral", **MIXTURES["mixtral"], **BALANCED)
    this = job(pairs(4), base, task="dpo")
    sides = sequences_of(side for row in this.encoded()[0] for side in row.sides)
    expected = 0.693147 + 0.5 * stock_balancing_loss(stock_model(base), sides).item()
    assert this.run().column("loss") == pytest.approx([expected], abs=1e-5)


SPLITS = [
    (1, {"microBatchTokens": 1, "gradientCheckpointing": True}),
    (1, {"attention": "eager", "gradientCheckpointing": "selective"}),
    (2, {"strategy": "ddp"}),
    (2, {"strategy": "fsdp"}),
    (2, {"strategy": "deepspeed", "deepspeed": {"stage": 3}}),
]


@pytest.mark.parametrize(("task", "rows"), [("sft", sums(5)), ("dpo", pairs(5)), ("classify", labelled(5))])
def test_no_split_and_no_shared_prefix_changes_a_step(job, tiny, sample, task, rows):
    """The last step has one row, which leaves a process idle."""
    base, model = tiny("qwen3_moe", **MIXTURES["qwen3_moe"]), {"config": BALANCED, "train": ["gate.weight"]}
    whole = (this := job(rows, base, task=task, model=model, training={"learningRate": 1e-3})).run()
    assert whole.steps[0]["metrics"]["routerLoss"] > 2
    for number, (processes, runtime) in enumerate(sample(SPLITS)):
        split = this.run("--processes", processes, "--set", f"runtime={json.dumps(runtime)}", output=f"split-{number}")
        assert_same_metrics(split, whole)
        assert split.column("metrics") == [pytest.approx(step, abs=1e-5) for step in whole.column("metrics")]


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        ("mixtral", {"router_aux_loss_coef": 0.1}, "router_aux_loss_coef has no effect unless output_router_logits"),
        ("deepseek_v3", {"output_router_logits": True}, "output_router_logits: transformers defines no such loss"),
    ],
)
def test_a_setting_with_no_effect_is_refused(job, tiny, architecture, config, message):
    this = job(base=tiny(architecture, **MIXTURES[architecture]), model={"config": config})
    assert f"model.config.{message}" in this.start().expect(2).err


def test_the_loss_needs_no_copy_of_the_base_outlasts_a_merge_and_leaves_an_export_that_generates(job, tiny):
    settings = {"model": {"config": BALANCED}, "relora": {"every": 1}, "training": {"maxSteps": 2}}
    run = job(base=tiny("mixtral", **MIXTURES["mixtral"]), checkpoint={"every": 1, "keep": 3}, **settings).run()
    assert run.snapshots == [1]
    assert all("routerLoss" in metrics for metrics in run.column("metrics"))
    prompts = torch.tensor([[0, 6, 7], [5, 6, 7]])
    reply = stock_model(run / "model").generate(prompts, attention_mask=prompts > 0, max_new_tokens=2, min_new_tokens=2)
    assert reply.shape == (2, 5)


def test_a_router_that_asks_for_float32_chooses_in_bfloat16_as_in_transformers(tiny):
    base, calls = tiny("deepseek_v3", **MIXTURES["deepseek_v3"]), []
    ours, stock = (stock_model(base, dtype=torch.bfloat16) for _ in range(2))
    runner = DecoderRunner(ours, torch.bfloat16)
    ours.model.layers[1].mlp.gate.register_forward_hook(lambda _, inputs, outputs: calls.append((inputs, outputs)))
    runner.hidden_states([Row(ids := np.arange(200), ids)])
    ((inputs, outputs),) = calls
    torch.testing.assert_close(outputs, stock.model.layers[1].mlp.gate(*inputs), atol=0, rtol=0)


def test_a_routers_matrix_trains_in_bfloat16_without_its_bias(job, tiny):
    base = tiny("gpt_oss", **MIXTURES["gpt_oss"], dtype=torch.bfloat16)
    run = job(sums(4), base, model={"dtype": "bfloat16", "train": ["router.weight"]}).run()
    before, after = (stock_model(folder).model.layers[0].mlp.router for folder in (base, run / "model"))
    assert not torch.equal(after.weight, before.weight)
    assert torch.equal(after.bias, before.bias)
