"""Quantised bases on the CUDA path: sharded, and with experts."""

import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from kubetune_trainer.loop import TrainLoop
from kubetune_trainer.training.relora import BaseWeights
from tests.support import gpus
from tests.support.experts import MIXTURES
from tests.support.faults import KeepLogits, MidStep, power_cut
from tests.support.prequantized import save_prequantized
from tests.support.reference import PROBE, stock_logits, stock_model

pytestmark = gpus.MARKS
on_two = pytest.mark.skipif(gpus.COUNT < 2, reason="needs 2 CUDA devices")

SHARDED = ("--processes", 2, "--set", "runtime.strategy=fsdp")
TRAINING = {"maxSteps": 4, "learningRate": 1e-3}


@on_two
@pytest.mark.parametrize("stored", ["llama", "mxfp4"])
def test_qlora_on_two_devices_follows_one_and_resumes_to_the_same_bytes(job, tiny, tmp_path, stored):
    base = tiny() if stored == "llama" else save_prequantized(tmp_path / "base", stored)
    settings = {"relora": {"every": 2}, "checkpoint": {"every": 1}, "runtime": {"deterministic": True}}
    this = job(base=base, model={"quantization": "nf4", "dtype": "auto"}, training=TRAINING, **settings)
    unbroken = this.run(*SHARDED, output="unbroken", gpu=True)
    assert unbroken.column("loss") == pytest.approx(this.run(output="one", gpu=True).column("loss"), abs=1e-2)
    this.start(*SHARDED, gpu=True, fault=MidStep(4, power_cut, rank=1)).expect(-signal.SIGKILL)
    assert this.run(*SHARDED, gpu=True).outcome == unbroken.outcome


@pytest.mark.parametrize(("architecture", "quantization"), [("qwen3_moe", "nf4"), ("gpt_oss", "int8")])
def test_quantised_experts_follow_the_cpu_and_export_what_they_trained(job, tiny, architecture, quantization):
    base = tiny(architecture, **MIXTURES[architecture])
    this = job(base=base, model={"quantization": quantization}, training=TRAINING)
    run = this.run(gpu=True, fault=KeepLogits(PROBE, this.folder / "live.pt"))
    assert run.column("loss") == pytest.approx(this.run(output="cpu").column("loss"), abs=5e-3)
    exported = stock_logits(stock_model(run / "model"), PROBE)
    torch.testing.assert_close(exported, torch.load(this.folder / "live.pt"), atol=1e-3, rtol=0)


@dataclass
class NoteMemory:
    """Writes what rank 0's device holds as the loop begins, and the most that it has held since the load."""

    path: Path

    def __call__(self):
        load, run = BaseWeights.load, TrainLoop.run

        def loading(weights):
            torch.cuda.reset_peak_memory_stats()
            return load(weights)

        def watched(loop, *arguments):
            if loop.world.is_rank0:
                self.path.write_text(f"{torch.cuda.memory_allocated()} {torch.cuda.max_memory_allocated()}")
            return run(loop, *arguments)

        BaseWeights.load, TrainLoop.run = loading, watched


@on_two
@pytest.mark.skipif(not gpus.SIMULATED, reason="a real device's workspaces are larger than this model")
def test_no_device_ever_holds_all_the_packed_weights(job, tiny):
    base, packed = tiny(hidden_size=128, intermediate_size=128, num_hidden_layers=40), 40 * 6 * 128**2
    settings = {"adapter": {"rank": 1, "targetModules": ["v_proj"]}, "export": {"merged": False}}
    this = job(base=base, model={"quantization": "int8", "dtype": "auto"}, training={"maxSteps": 1}, **settings)
    this.run(*SHARDED, gpu=True, fault=NoteMemory(this.folder / "memory"))
    held, most = map(int, (this.folder / "memory").read_text().split())
    assert packed / 2 < held < most < packed
