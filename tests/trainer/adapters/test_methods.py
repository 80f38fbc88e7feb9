"""For each adapter on each kind of base: the export is the trained model, and a kill changes nothing."""

import json
import signal

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import kubetune
from kubetune_trainer.model.weights.quantization import Quantization, QuantizedLinear
from tests.support.faults import MidStep, power_cut
from tests.support.jobs import TRAINING_COPY, sums
from tests.support.prequantized import four_bits_by_lookup
from tests.support.reference import PROBE, assert_gives, stock_logits, stock_loss, stock_model

pytestmark = [
    pytest.mark.sampled,
    pytest.mark.filterwarnings(
        "ignore:fan_in_fan_out", "ignore:Initializing zero", "ignore:The following rank_pattern"
    ),
]

RELORA = {"relora": {"every": 2}}
METHODS = {
    "lora": {"adapter": {}},
    "dora": {"adapter": {"type": "dora"}},
    "adalora": {"adapter": {"type": "adalora", "rank": 1, "alpha": 256, "adaloraInitialRank": 4}},
    "asymmetric": {"adapter": {"type": "asymmetric"}},
    "mora": {"adapter": {"type": "mora"}},
    "relora": {"adapter": {"loraPlusRatio": 2}} | RELORA,
    "redora": {"adapter": {"type": "dora"}} | RELORA,
    "reasymmetric": {"adapter": {"type": "asymmetric"}} | RELORA,
    "remora": {"adapter": {"type": "mora"}, "relora": {"every": 1, "moraTypes": 4}},
}
BASES = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "nf4": {"quantization": "nf4"},
    "int8": {"quantization": "int8"},
}


def killed_and_unbroken(this):
    """Returns the resumed run, and the logits of the model that was live at its end."""
    this.start(fault=MidStep(5, power_cut)).expect(-signal.SIGKILL)
    run, logits = this.train()
    assert run.outcome == this.run(output="unbroken").outcome
    return run, logits


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("method", METHODS)
def test_export_and_resume(job, tiny, method, base):
    spec = METHODS[method] | {"model": BASES[base], "training": {"maxSteps": 6}, "checkpoint": {"every": 3}}
    spec["adapter"] = {"rank": 4, "dropout": 0.1} | spec["adapter"]
    run, logits = killed_and_unbroken(job(base=tiny("qwen2"), export={"dtype": "float32"}, **spec))

    model = stock_model(run / "model")
    assert "quantization_config" not in json.loads((run / "model/config.json").read_text())
    moved = (stock_logits(stock_model(tiny("qwen2")), PROBE) - logits).norm()
    assert moved > 1
    if base == "bfloat16":
        assert (stock_logits(model, PROBE) - logits).norm() < 0.02 * logits.norm() < moved / 2
    else:
        assert_gives(model, logits)
        assert_gives(kubetune.load_adapter(run / "adapter"), logits)
    if base == "float32" and "mora" not in method:
        assert_gives(peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter"), logits)
    if method == "adalora":
        ranks = [len(t) for name, t in load_file(run / "adapter/adapter_model.safetensors").items() if "lora_E" in name]
        assert (sum(ranks), min(ranks)) == (len(ranks), 0)


@pytest.mark.parametrize(
    ("method", "model"), [("redora", {"quantization": "nf4"}), ("remora", {}), ("adalora", {"quantization": "int8"})]
)
def test_layers_that_are_stored_transposed(job, tiny, method, model):
    this = job(base=tiny("gpt2"), model=model, training={"maxSteps": 6}, checkpoint={"every": 3}, **METHODS[method])
    run, logits = killed_and_unbroken(this)
    assert_gives(stock_model(run / "model"), logits)


def test_quantised_layers_with_no_adapter_on_them_in_bfloat16(job):
    model = {"quantization": "nf4", "dtype": "bfloat16", "extraTokens": ["plus 1"]}
    spec = {"adapter": {"targetModules": ["v_proj"]}, "training": {"maxSteps": 6}, "checkpoint": {"every": 3}}
    run, logits = killed_and_unbroken(job(model=model, **spec, **RELORA))
    assert (stock_logits(stock_model(run / "model"), PROBE) - logits).norm() < 0.03 * logits.norm()


def test_adamw8bit_follows_adamw_and_resumes_exactly(job):
    training = {"maxSteps": 6, "optimizer": "adamw8bit", "learningRate": 1e-3}
    this = job(adapter={"trainEmbeddings": True}, training=training, checkpoint={"every": 3}, **RELORA)
    run, _ = killed_and_unbroken(this)
    state = load_file(run / "checkpoints/step-00000006/optimizer.safetensors")
    assert state["model.embed_tokens.weight:state1"].dtype == torch.uint8
    exact = this.run("--set", "training.optimizer=adamw", output="exact")
    assert run.column("loss") == pytest.approx(exact.column("loss"), abs=0.01)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_the_quantised_base_is_the_one_that_transformers_loads(job, tiny, kind):
    """So an adapter goes onto the base as its users quantise it. An evaluation first must not break training."""
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**nf4 if kind == "nf4" else {"load_in_8bit": True})
    reference = AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=config, device_map="cpu")
    with four_bits_by_lookup():
        reference = reference.dequantize()
    data, evaluation = {"validation": [TRAINING_COPY]}, {"beforeTraining": True}
    this = job(sums(4), model={"quantization": kind}, data=data, evaluation=evaluation)
    run, (rows, _) = this.run(), this.encoded()
    assert run.column("loss") == pytest.approx([stock_loss(reference, rows).item()], abs=1e-4)
    assert run.column("loss") != pytest.approx([stock_loss(stock_model(tiny()), rows).item()], abs=1e-4)
    assert run.column("gradNorm") == this.run("--set", "evaluation={}", output="unevaluated").column("gradNorm")


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_quantised_layer_has_the_gradients_of_its_unpacked_matrix_and_does_not_keep_it(kind):
    torch.manual_seed(0)
    plain, x, cpu, kept = torch.nn.Linear(48, 32), torch.randn(2, 5, 48, requires_grad=True), torch.device("cpu"), []
    layer = QuantizedLinear(plain, Quantization(kind, 2), cpu, torch.float32)
    plain.weight.data = Quantization(kind, 2).round_trip(plain.weight, cpu)
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        output = layer(x)
    assert not kept
    ours, theirs = (torch.autograd.grad(y.square().sum(), [x, plain.bias]) for y in (output, plain(x)))
    torch.testing.assert_close(ours, theirs)
