"""Adapters on mixtures of experts, from the command line, against stock transformers and peft."""

import json
import signal
from itertools import product

import peft
import pytest
import torch
from safetensors.torch import load_file

import kubetune
from tests.support.commands import Command
from tests.support.experts import MIXTURES
from tests.support.faults import MidStep, power_cut
from tests.support.jobs import GRADIENT_STEP, Job, sums
from tests.support.reference import (
    PROBE,
    assert_gives,
    assert_same_metrics,
    assert_stepped_by_the_gradient,
    stock_logits,
    stock_loss,
    stock_model,
)
from tests.trainer.test_released import resumed

pytestmark = pytest.mark.sampled
each_mixture = pytest.mark.parametrize("architecture", MIXTURES)


@pytest.fixture
def mixture(tiny):
    return lambda architecture="qwen3_moe", **config: tiny(architecture, **(MIXTURES[architecture] | config))


def adapter_of(run):
    return load_file(run / "adapter/adapter_model.safetensors")


def through_peft(base, run, **options):
    return peft.PeftModel.from_pretrained(stock_model(base, experts_implementation="eager"), run / "adapter", **options)


def changed(base, run):
    """The parameters of the last block that the export changes."""
    before, after = (stock_model(folder).model.layers[-1].state_dict() for folder in (base, run / "model"))
    return {name: after[name] != before[name] for name in before if not torch.equal(after[name], before[name])}


def assert_exports(base, run, live):
    assert_gives(stock_model(run / "model"), live)
    assert_gives(through_peft(base, run), live)
    assert_gives(kubetune.load_adapter(run / "adapter"), live)


@each_mixture
def test_the_loss_and_the_gradients_are_those_of_peft_and_the_exports_compute_what_trained(job, mixture, architecture):
    base = mixture(architecture)
    this = job(sums(4), base, adapter={"rank": 3, "alpha": 6}, training=GRADIENT_STEP)
    one, (two, live) = this.run(output="one"), this.train("--set", "training.epochs=2")
    reference = through_peft(base, one, is_trainable=True)
    (loss := stock_loss(reference, this.encoded()[0])).backward()
    assert two.column("loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    gradients = {name: p.grad for name, p in reference.named_parameters() if p.requires_grad}
    before, after = adapter_of(one), adapter_of(two)
    steps = {name: before[name] - after[name] for name in before}
    torch.testing.assert_close(steps, peft.get_peft_model_state_dict(reference, gradients), atol=1e-5, rtol=0)

    assert_exports(base, two, live)
    assert load_file(two / "model/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert changed(base, two).keys() >= {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    assert not changed(base, two).keys() & {"mlp.gate.weight", "mlp.router.weight"}


@each_mixture
def test_bfloat16_follows_peft(job, mixture, architecture):
    base = mixture(architecture, dtype=torch.bfloat16)
    this = job(sums(4), base, model={"dtype": "bfloat16"}, training=GRADIENT_STEP | {"learningRate": 0.1})
    one, two = this.run(output="one"), this.run("--set", "training.epochs=2", output="two")
    reference = through_peft(base, one, is_trainable=True).float()
    (loss := stock_loss(reference, this.encoded()[0])).backward()
    assert two.column("loss")[1] == pytest.approx(loss.item(), abs=0.03)
    gradients = {name: p.grad for name, p in reference.named_parameters() if p.requires_grad}
    gradients, before, after = peft.get_peft_model_state_dict(reference, gradients), adapter_of(one), adapter_of(two)
    names = [name for name in gradients if ".experts." in name]
    found = torch.cat([(before[name] - after[name]).flatten() / 0.1 for name in names])
    expected = torch.cat([gradients[name].flatten() for name in names])
    assert (found - expected).norm() < 0.25 * expected.norm()  # A token near a tie takes another expert.
    assert stock_loss(stock_model(one / "model").float(), this.encoded()[0]).item() == pytest.approx(
        loss.item(), abs=0.03
    )


@each_mixture
def test_full_training_has_the_gradients_of_transformers(job, mixture, architecture):
    this = job(sums(4), mixture(architecture), adapter={"type": "none"}, training=GRADIENT_STEP)
    stock_loss(reference := stock_model(mixture(architecture)), this.encoded()[0]).backward()
    assert_stepped_by_the_gradient(reference, stock_model(this.run() / "model"))


@pytest.mark.parametrize(
    ("architecture", "names", "first_rows"),
    [
        ("qwen3_moe", ["gate_proj", "up_proj", "down_proj"], slice(None)),
        ("mixtral", ["w1"], slice(0, 48)),
        ("gpt_oss", ["up_proj"], slice(1, None, 2)),
        ("deepseek_v3", ["down_proj"], slice(0)),
    ],
)
def test_the_usual_names_reach_the_experts(job, mixture, architecture, names, first_rows):
    base = mixture(architecture)
    run, live = job(base=base, adapter={"targetModules": names}).train()
    assert_exports(base, run, live)
    moved = changed(base, run)
    assert ("mlp.experts.down_proj" in moved) == ("down_proj" in names)
    assert not any("self_attn" in name for name in moved)
    outputs = 2 * 24 if architecture in ("qwen3_moe", "deepseek_v3") else 2 * 48
    rows = moved.get("mlp.experts.gate_up_proj", torch.zeros(1, outputs, 1)).any(0).any(int(architecture != "gpt_oss"))
    assert rows.nonzero()[:, 0].tolist() == list(range(outputs))[first_rows]


@pytest.mark.parametrize(
    ("architecture", "spec", "moves"),
    [
        ("qwen3_moe", {"model": {"train": ["gate.weight"]}}, "mlp.gate.weight"),
        ("gpt_oss", {"model": {"train": ["router", "proj_bias"]}}, "mlp.experts.down_proj_bias"),
        ("mixtral", {"model": {"train": ["down_proj"]}}, "mlp.experts.down_proj"),
        ("gpt_oss", {"adapter": {"type": "asymmetric", "rank": 4}}, "mlp.experts.gate_up_proj"),
        ("mixtral", {"adapter": {"dropout": 0.2}}, "mlp.experts.gate_up_proj"),
        ("qwen3_moe", {"adapter": {"type": "dora"}}, "self_attn.q_proj.weight"),
    ],
)
def test_what_else_trains_is_exported(job, mixture, architecture, spec, moves):
    run, live = job(base=mixture(architecture), **spec).train()
    assert_exports(mixture(architecture), run, live)
    assert moves in changed(mixture(architecture), run)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        *(
            ({"adapter": {"type": kind, "targetModules": ["q_proj", "up_proj"]}}, f"{kind} cannot adapt fused experts")
            for kind in ("dora", "adalora", "mora")
        ),
        ({"adapter": {"targetModules": ["gate"]}}, "A router trains with model.train"),
        ({"model": {"train": ["router"]}}, "The routers are model.layers.0.mlp.gate (and 1 alike)"),
        ({"model": {"config": {"num_experts_per_tok": 7}}}, "model.config.num_experts_per_tok is 7, of only 6 experts"),
    ],
)
def test_what_cannot_train_is_refused(job, mixture, spec, message):
    assert message in job(base=mixture(), **spec).start().expect(2).err


def test_a_router_that_is_a_linear_layer_is_adapted_only_by_name(job, tiny):
    base = tiny("hunyuan_v1_moe", num_experts=4, moe_topk=2, head_dim=8)
    this = job(base=base, training={"maxSteps": 1})
    assert not any(".wg." in name for name in adapter_of(this.run()))
    assert all(".wg." in name for name in adapter_of(this.run("--set", "adapter.targetModules=[wg]", output="b")))


@pytest.mark.parametrize("parameters", [["gate_up_proj", "down_proj"], ["experts.gate_up_proj"]])
def test_an_adapter_of_pefts_is_continued(job, mixture, tmp_path, parameters):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=parameters, init_lora_weights=False)
    (theirs := peft.get_peft_model(stock_model(mixture("gpt_oss")), settings)).save_pretrained(tmp_path / "theirs")
    this = job(sums(4), mixture("gpt_oss"), adapter={"from": "theirs"})
    assert this.run().column("loss") == pytest.approx([stock_loss(theirs, this.encoded()[0]).item()], abs=1e-5)


def test_pefts_adapter_by_the_usual_names_is_loaded_continued_and_exported(job, mixture, tmp_path):
    names = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    settings = peft.LoraConfig(r=2, lora_alpha=3, target_modules=names, init_lora_weights=False, use_rslora=True)
    (theirs := peft.get_peft_model(stock_model(mixture()), settings)).save_pretrained(tmp_path / "theirs")
    assert list(theirs.peft_config["default"].rank_pattern.values()) == [4]
    assert_gives(kubetune.load_adapter(tmp_path / "theirs"), stock_logits(theirs, PROBE))
    this = job(sums(4), mixture(), adapter={"from": "theirs"})
    run, live = this.train()
    assert run.column("loss") == pytest.approx([stock_loss(theirs, this.encoded()[0]).item()], abs=1e-5)
    assert_exports(mixture(), run, live)


def test_experts_of_another_layout_are_pointed_out(job, tiny, mixture):
    shape = {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 48}
    this = job(base=tiny("llama4_text", **shape), training={"maxSteps": 1})
    for command in (this.start(), Command("plan", this.path)):
        assert (
            "neither adapted nor quantised: model.layers.0.feed_forward.experts" in command.expect(0).err + command.out
        )
    assert "experts" not in Command("plan", job(base=mixture("gpt_oss")).path).expect(0).out


def test_a_released_run_resumes_with_its_own_layers_and_no_balancing_loss(tmp_path):
    run, expected = resumed("format-1-experts", tmp_path)
    assert [line["loss"] for line in run.metrics] == pytest.approx([line["loss"] for line in expected], rel=1e-4)
    assert "mlp.shared_expert.up_proj.weight" in (moved := changed(tmp_path / "base", run))
    assert not any(".experts." in name for name in moved)


def test_relora_agrees_between_strategies_and_ends_identical_after_a_kill(tmp_path, mixture, sample):
    for architecture, strategy in sample(list(product(MIXTURES, ["ddp", "fsdp"]))):
        assert_relora_holds(tmp_path / f"{architecture}-{strategy}", mixture(architecture), strategy)


def assert_relora_holds(folder, base, strategy):
    training, adapter = {"maxSteps": 5, "learningRate": 1e-3}, {"dropout": 0.1, "rank": 4}
    this = Job(folder, base, adapter=adapter, relora={"every": 2}, training=training, checkpoint={"every": 1})
    plain, live = this.train()
    assert_gives(stock_model(plain / "model"), live)
    assert_gives(through_peft(plain / "snapshots/step-00000004", plain), live)

    runtime = json.dumps({"strategy": strategy, "microBatchTokens": 70, "gradientCheckpointing": True})
    arguments = ("--processes", 2, "--set", f"runtime={runtime}")
    unbroken = this.run(*arguments, output="unbroken")
    assert_same_metrics(unbroken, plain)
    torch.testing.assert_close(stock_logits(stock_model(unbroken / "model"), PROBE), live, atol=1e-4, rtol=0)
    this.start(*arguments, output="killed", fault=MidStep(4, power_cut, rank=1)).expect(-signal.SIGKILL)
    assert this.run(*arguments, output="killed").outcome == unbroken.outcome
