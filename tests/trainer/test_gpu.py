"""The CUDA path against the CPU's. `pytest -m gpu` runs these, with no network."""

import pytest
import torch

from tests.support.faults import KeepLogits, MidStep, terminate_this_process
from tests.support.reference import PROBE, stock_logits, stock_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "bloom"])
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_losses_match_the_cpu(job, tiny, architecture, adapter, dtype, tolerance):
    this = job(base=tiny(architecture), adapter={"type": adapter}, training={"learningRate": 1e-3})
    assert "1 x cuda" in this.start("--set", f"model.dtype={dtype}", gpu=True).expect(0).err
    assert this.run_at().column("loss") == pytest.approx(this.run(output="cpu").column("loss"), abs=tolerance)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_resumed_run_with_dropout_follows_an_unbroken_one(job, processes):
    if torch.cuda.device_count() < processes:
        pytest.skip(f"needs {processes} CUDA devices")
    this = job(adapter={"dropout": 0.1}, model={"config": {"attention_dropout": 0.1}}, training={"epochs": 2})
    this.start("--processes", processes, gpu=True, fault=MidStep(3, terminate_this_process)).expect(75)
    resumed, unbroken = this.run("--processes", processes, gpu=True), this.run(output="unbroken", gpu=True)
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss"), abs=1e-4)


@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
@pytest.mark.parametrize("kind", ["lora", "dora", "adalora", "asymmetric", "mora"])
def test_each_adapter_exports_what_it_trained(job, kind, quantization):
    relora = None if kind == "adalora" else {"every": 2}
    training = {"optimizer": "adamw8bit"}
    this = job(model={"quantization": quantization}, adapter={"type": kind}, relora=relora, training=training)
    run = this.run(gpu=True, fault=KeepLogits(PROBE, this.folder / "live.pt"))
    exported = stock_logits(stock_model(run / "model"), PROBE)
    torch.testing.assert_close(exported, torch.load(this.folder / "live.pt"), atol=1e-3, rtol=0)
