"""A quantised base under FSDP, against one plain process."""

import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.support.experts import MIXTURES
from tests.support.faults import MidStep, power_cut
from tests.support.jobs import sums
from tests.support.reference import assert_same_metrics

FSDP = ("--set", "runtime.strategy=fsdp", "--set", "runtime.microBatchTokens=70")
SPEC = {
    "data": {"validationFraction": 0.25},
    "training": {"maxSteps": 4, "learningRate": 1e-3},
    "checkpoint": {"every": 1},
}


def test_qlora_on_two_processes_follows_one_and_resumes_exactly_after_a_merge(job):
    this = job(sums(12), model={"quantization": "nf4"}, relora={"every": 2}, **SPEC)
    arguments = (*FSDP, "--processes", 2)
    unbroken = this.run(*arguments, output="unbroken")
    assert_same_metrics(unbroken, this.run(output="plain"))
    this.start(*arguments, fault=MidStep(4, power_cut, rank=1)).expect(-signal.SIGKILL)
    assert "Resuming from step 3" in this.start(*arguments).expect(0).err
    assert this.run_at().outcome == unbroken.outcome


@pytest.mark.long
def test_zero_splits_the_optimizer_of_a_quantised_mixture(job, tiny):
    this = job(sums(12), tiny("qwen3_moe", **MIXTURES["qwen3_moe"]), model={"quantization": "nf4"}, **SPEC)
    assert_same_metrics(this.run("--processes", 2, "--set", "runtime.strategy=deepspeed"), this.run(output="1"))


@pytest.mark.long
@pytest.mark.sampled
@pytest.mark.parametrize("quantization", ["nf4", "int8"])
@pytest.mark.parametrize(
    ("architecture", "adapter", "recompute"),
    [
        ("gpt2", {"type": "dora"}, "selective"),
        ("qwen2", {"targetModules": ["v_proj"], "trainEmbeddings": True}, "true"),
    ],
)
def test_shards_of_uneven_size_give_the_export_of_one_process(
    job, tiny, quantization, architecture, adapter, recompute
):
    this = job(sums(12), tiny(architecture), model={"quantization": quantization}, adapter=adapter, **SPEC)
    runs = (
        this.run(*FSDP, "--processes", 3, "--set", f"runtime.gradientCheckpointing={recompute}"),
        this.run(output="1"),
    )
    assert_same_metrics(*runs)
    torch.testing.assert_close(*(load_file(run / "model/model.safetensors") for run in runs), atol=1e-5, rtol=0)
