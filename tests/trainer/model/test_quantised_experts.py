"""Experts in NF4 and int8, against a stock model whose matrices bitsandbytes has rounded one by one."""

import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

import kubetune
from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.model.weights.quantization import PackedMatrices, Quantization
from kubetune_trainer.runtime.bnb import bitsandbytes
from tests.support.experts import MIXTURES
from tests.support.faults import MidStep, power_cut
from tests.support.jobs import sums
from tests.support.prequantized import four_bits_by_lookup
from tests.support.reference import PROBE, assert_same_metrics, stock_logits, stock_loss, stock_model

CPU = torch.device("cpu")


def rounded(matrix, kind):
    functional = bitsandbytes().functional
    if kind == "int8":
        return functional.int8_vectorwise_dequant(*functional.int8_vectorwise_quant(matrix.half())[:2])
    codes, state = functional.quantize_4bit(matrix.contiguous(), compress_statistics=True, quant_type="nf4")
    with four_bits_by_lookup():
        return functional.dequantize_4bit(codes, state)


@torch.no_grad()
def rounded_model(folder, kind):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight, kind))
        for stack in (weight for weight in module.parameters(recurse=False) if weight.ndim == 3):
            for matrix in stack.mT if module.is_transposed else stack:
                matrix.copy_(rounded(matrix, kind))
    return model


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("shape", [(3, 130, 128), (3, 5, 6)], ids=["several nested blocks", "a block cut short"])
def test_any_run_of_experts_unpacks_as_each_would_alone(kind, shape):
    stack = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed, expected = PackedMatrices(stack, Quantization(kind), CPU, torch.float32), [rounded(m, kind) for m in stack]
    for which in (slice(None), slice(1, 3), slice(2, 3)):
        torch.testing.assert_close(
            packed.unpack(which), torch.stack(expected[which]), atol=0, rtol=2e-7 * (kind == "int8")
        )
    corrected = Quantization(kind, merged_rank=1)
    packed.repack(2 * stack, corrected, torch.Tensor.copy_)
    torch.testing.assert_close(packed.unpack(), corrected.round_trip(2 * stack, CPU))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("architecture", MIXTURES)
def test_it_trains_on_the_rounded_experts_and_exports_what_it_trained(job, tiny, architecture, kind):
    folder = tiny(architecture, **MIXTURES[architecture])
    this = job(sums(4), folder, model={"quantization": kind}, training={"epochs": 3})
    (run, logits), (rows, _) = this.train(), this.encoded()
    assert run.column("loss")[0] == pytest.approx(stock_loss(rounded_model(folder, kind), rows).item(), abs=2e-6)
    for exported in (stock_model(run / "model"), kubetune.load_adapter(run / "adapter")):
        torch.testing.assert_close(stock_logits(exported, PROBE), logits, atol=2e-5, rtol=0)


def test_a_router_is_never_packed_and_nor_are_the_experts_of_a_run_that_began_without(job, tiny):
    experts = {"num_experts": 4, "moe_topk": 2, "head_dim": 8}  # Its router is a linear layer.
    base = job(base=tiny("hunyuan_v1_moe", **experts), model={"quantization": "nf4"}).base

    def packed():
        names = TrainableParams(base.on_meta_device(), base, None, torch.device("meta"), torch.float32).quantized
        return {name.partition(".mlp.")[2] for name in names if ".mlp." in name and "shared" not in name}

    assert packed() == {"experts.gate_up_proj", "experts.down_proj"}
    base.inputs = base.inputs.model_copy(update={"reaches_experts": False})
    assert packed() == {"gate.wg"}


@pytest.mark.long
@pytest.mark.sampled
@pytest.mark.parametrize(("architecture", "kind"), [("qwen3_moe", "nf4"), ("gpt_oss", "nf4"), ("deepseek_v3", "int8")])
def test_under_fsdp_it_follows_one_process_and_resumes_exactly_after_a_merge(job, tiny, architecture, kind):
    settings = {"training": {"maxSteps": 4, "learningRate": 1e-3}, "relora": {"every": 2}, "checkpoint": {"every": 1}}
    this = job(sums(12), tiny(architecture, **MIXTURES[architecture]), model={"quantization": kind}, **settings)
    plain, logits = this.train()
    torch.testing.assert_close(stock_logits(stock_model(plain / "model"), PROBE), logits, atol=2e-5, rtol=0)
    arguments = ("--set", "runtime.strategy=fsdp", "--processes", 2)
    assert_same_metrics(unbroken := this.run(*arguments, output="unbroken"), plain)
    this.start(*arguments, output="killed", fault=MidStep(4, power_cut, rank=1)).expect(-signal.SIGKILL)
    assert this.run(*arguments, output="killed").outcome == unbroken.outcome
