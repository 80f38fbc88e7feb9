"""Distillation, KTO and the losses for pairs, with each strategy, each adapter and each device."""

import signal

import pytest

from tests.support import gpus
from tests.support.encoders import illustrated
from tests.support.experts import MIXTURES
from tests.support.faults import MidStep, power_cut
from tests.support.jobs import TRAINING_COPY, judged, pairs, sums
from tests.support.reference import assert_same_metrics
from tests.support.watchers import forbid_waiting

STRATEGIES = {
    "ddp": "{strategy: ddp}",
    "fsdp": "{strategy: fsdp}",
    "zero2": "{strategy: deepspeed, deepspeed: {stage: 2}}",
    "zero3": "{strategy: deepspeed, deepspeed: {stage: 3}}",
}


@pytest.fixture
def job_of(job, tiny, vlm):
    """Each of its two epochs ends with a step of one row, which leaves a second process idle."""

    def make(loss, **spec):
        training = {"epochs": 2, "learningRate": 1e-3}
        spec = {"data": {"validationFraction": 0.25}, "checkpoint": {"every": 1}} | spec
        if loss == "kto on a stream of images":
            spec["data"], training = {"streaming": True, "validation": [TRAINING_COPY]}, training | {"maxSteps": 5}
            return job(illustrated(judged(6)), vlm, task="kto", training=training, **spec)
        if loss == "kto":
            return job(judged(12), task="kto", training=training, **spec)
        if loss in ("ipo", "simpo", "orpo"):
            beta = {"beta": 1} if loss == "ipo" else {}
            return job(pairs(12), task="dpo", training=training | beta | {"preferenceLoss": loss}, **spec)
        teacher = {"name": str(tiny("granite", hidden_size=64))}
        if loss == "on-policy":
            training |= {"onPolicyRatio": 0.5, "divergence": "reverse"}
            spec |= {"sampling": {"maxNewTokens": 5}}
            teacher = {"name": str(tiny("mixtral", **MIXTURES["mixtral"])), "quantization": "int8"}
        return job(sums(12), task="distill", teacher=teacher, training=training, **spec)

    return make


def under(strategy, processes=2):
    return "--processes", processes, "--set", f"runtime={STRATEGIES[strategy]}", "--set", "runtime.microBatchTokens=70"


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("loss", "strategy"),
    [
        *[("on-policy", "ddp"), ("on-policy", "fsdp"), ("distill", "zero3")],
        *[("kto", "fsdp"), ("kto on a stream of images", "ddp"), ("orpo", "zero2")],
    ],
)
def test_a_killed_run_ends_identical_and_two_processes_match_one(job_of, loss, strategy):
    this = job_of(loss, relora={"every": 2})
    alone, unbroken = this.run(output="alone"), this.run(*under(strategy), output="unbroken")
    assert len(set(alone.column("loss"))) > 2
    assert_same_metrics(unbroken, alone)
    assert unbroken.result["evaluations"] == {
        "validation": pytest.approx(alone.result["evaluations"]["validation"], abs=2e-5)
    }
    this.start(*under(strategy), fault=MidStep(4, power_cut)).expect(-signal.SIGKILL)
    told = this.start(*under(strategy)).expect(0).err
    assert "Resuming from step 3" in told
    assert this.run_at().outcome == unbroken.outcome
    assert (", sharded over 2" in told) == (bool(this.manifest.spec.teacher) and strategy != "ddp")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("loss", "adapter"),
    [
        *[("distill", "dora"), ("on-policy", "mora"), ("kto", "adalora")],
        *[("ipo", "asymmetric"), ("simpo", "none"), ("orpo", "lora")],
    ],
)
def test_each_adapter_learns_in_bfloat16(job_of, loss, adapter):
    evaluated = {"data": {"validation": [TRAINING_COPY]}, "evaluation": {"beforeTraining": True}}
    this = job_of(loss, model={"dtype": "bfloat16"}, adapter={"type": adapter}, **evaluated)
    before, *_, after = this.run("--set", "training.learningRate=3e-3", "--set", "training.epochs=4").evaluations
    assert after["loss"] < before["loss"]


class TestOnAGpu:
    pytestmark = gpus.MARKS

    @pytest.mark.parametrize(
        ("loss", "dtype", "strategy", "tolerance"),
        [
            ("distill", "bfloat16", "ddp", 3e-2),
            ("on-policy", "float32", "fsdp", 1e-4),
            ("distill", "float32", "zero3", 1e-4),
            ("kto", "float16", "ddp", 5e-3),
            ("ipo", "float32", "ddp", 1e-4),
            ("simpo", "bfloat16", "ddp", 3e-2),
            ("orpo", "float16", "ddp", 5e-3),
        ],
    )
    def test_the_losses_match_the_cpu(self, job_of, loss, dtype, strategy, tolerance):
        this, is_plain = job_of(loss), strategy == "ddp"
        arguments = (*under(strategy, 1 if is_plain else min(2, gpus.COUNT)), "--set", f"model.dtype={dtype}")
        fault = forbid_waiting if is_plain and loss != "kto" and dtype != "float16" else None
        assert "x cuda" in this.start(*arguments, gpu=True, fault=fault).expect(0).err
        assert this.run_at().column("loss") == pytest.approx(this.run(output="cpu").column("loss"), abs=tolerance)
