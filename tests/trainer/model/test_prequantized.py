"""Checkpoints that are stored quantised, against transformers' unpacking of them."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import kubetune
from kubetune_api.errors import InputError
from kubetune_trainer.model.weights.prequantized import Prequantized
from tests.support.encoders import save_multimodal_model
from tests.support.hub import UseHub, running_hub
from tests.support.jobs import labelled
from tests.support.models import save_tiny_model
from tests.support.prequantized import FORMS, rewrite, save_prequantized, store_in_fp8, unpacked_by_transformers
from tests.support.reference import PROBE, stock_logits, stock_loss, stock_model

FP8 = torch.float8_e4m3fn


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return functools.cache(lambda form: save_prequantized(tmp_path_factory.mktemp(form), form))


@pytest.mark.parametrize("form", FORMS)
def test_each_weight_is_what_transformers_unpacks(job, stored, form):
    ours, theirs = job(base=stored(form)).base.load(), unpacked_by_transformers(stored(form), form)
    weights = {name: weight.clone() for name, weight in ours.named_parameters()}
    # bitsandbytes multiplies int8 by the scale and then by 1/127, which may round the other way.
    torch.testing.assert_close(weights, dict(theirs.named_parameters()), atol=0, rtol=2**-7 * (form == "int8"))


@pytest.mark.sampled
@pytest.mark.parametrize("form", ["mxfp4", "fp8", "nf4"])
@pytest.mark.parametrize(
    "spec", [{}, {"relora": {"every": 2}}, {"adapter": {"type": "none"}}, {"model": {"quantization": "nf4"}}], ids=str
)
def test_it_trains_and_exports_an_ordinary_model(job, stored, form, spec):
    model = {"dtype": "auto"} | spec.get("model", {})
    this = job(base=stored(form), **spec | {"model": model, "training": {"batchSize": 10, "epochs": 4}})
    (run, logits), reference = this.train(), unpacked_by_transformers(stored(form), form).float()
    if "quantization" not in model:
        assert run.column("loss")[0] == pytest.approx(stock_loss(reference, this.encoded()[0]).item(), abs=0.02)
    assert run.column("loss")[-1] < run.column("loss")[0] - 0.1
    config = json.loads((run / "model/config.json").read_text())
    assert (config["dtype"], config.get("quantization_config")) == ("bfloat16", None)
    assert {tensor.dtype for tensor in load_file(run / "model/model.safetensors").values()} == {torch.bfloat16}
    exported, report = stock_model(run / "model", output_loading_info=True)
    assert not any(report.values())
    moved = (stock_logits(reference, PROBE) - logits).norm()
    assert (stock_logits(exported.float(), PROBE) - logits).norm() < 0.2 * moved
    if "adapter" not in spec:
        assert (stock_logits(kubetune.load_adapter(run / "adapter"), PROBE) - logits).norm() < 0.2 * moved


def test_the_log_says_what_becomes_of_the_weights_and_what_the_export_is(job, stored):
    told = job(base=stored("mxfp4"), training={"maxSteps": 1}, export={"dtype": "float16"}).start().expect(0).err
    assert "is stored in MXFP4. Its weights are unpacked to bfloat16, and stay so without model.quantization" in told
    assert "The merged export is an unquantised float16 model" in told


@pytest.mark.parametrize(
    ("suffix", "grid", "block", "spread"),
    [
        ("_scale_inv", (2, 2), (4, 4), (4, 4)),  # The last rows and columns do not fill their blocks.
        ("_scale", (6, 1), (), (1, 7)),
        ("_scale", (6,), (), (1, 7)),
        ("_scale", (), (), (6, 7)),
    ],
)
def test_an_fp8_scale_may_be_for_a_block_a_row_or_the_matrix(suffix, grid, block, spread):
    codes, scales = torch.randn(6, 7).to(FP8), torch.rand(grid)
    tensors = {"a.weight": codes, f"a.weight{suffix}": scales, "a.input_scale": torch.ones(())}
    ((name, weight),) = Prequantized("", "FP8", torch.float32, block).unpacked(tensors).items()
    table = scales.view(len(scales) if grid else 1, -1)
    expected = [[codes[r, c].float() * table[r // spread[0], c // spread[1]] for c in range(7)] for r in range(6)]
    assert (name, weight.tolist()) == ("a.weight", torch.tensor(expected).tolist())


@pytest.mark.parametrize(
    ("method", "extra", "message"),
    [
        ("awq", {}, "is stored quantised by awq, and only MXFP4, FP8 and bitsandbytes"),
        (
            "fp8",
            {"": torch.zeros(32, 32, dtype=FP8)},
            r"its files have no model.layers.0.self_attn.o_proj.weight_scale_inv",
        ),
        ("fp8", {"": torch.zeros(32, 32, dtype=FP8), "_scale_inv": torch.ones(7, 7)}, "scales for .* do not fit"),
        ("fp8", {"": torch.zeros(32, 32, dtype=torch.int8)}, "stores .*o_proj.weight in a form that is not FP8"),
    ],
)
def test_what_cannot_be_unpacked_is_refused(job, tmp_path, method, extra, message):
    def convert(name, weight):
        return {name: weight} | {name + end: tensor for end, tensor in extra.items() if "o_proj" in name}

    base = rewrite(save_tiny_model(tmp_path / "base"), convert, quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"model.name: .*{message}"):
        job(base=base).base.load()


def test_a_tensor_that_the_model_passes_over_is_exported_unpacked(job, tmp_path):
    def convert(name, weight):
        head = {"mtp.weight": torch.ones(2, 2).to(FP8), "mtp.weight_scale_inv": torch.full((1, 1), 3.0)}
        return {name: weight} | (head if name == "model.norm.weight" else {})

    folder = rewrite(save_tiny_model(tmp_path / "base"), convert, quantization_config={"quant_method": "fp8"})
    base = job(base=folder).base
    base.save(tmp_path / "saved", base.load())
    extras = {name: t.tolist() for name, t in load_file(tmp_path / "saved/model.safetensors").items() if "mtp" in name}
    assert extras == {"mtp.weight": [[3, 3], [3, 3]]}


def from_the_hub(this, tmp_path, folder):
    with running_hub() as hub:
        hub.push("someone/fp8", folder)
        return this.run("--set", "model.name=someone/fp8", fault=UseHub(hub.url, tmp_path / "cache"))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["own code", "multimodal", "classifier"])
def test_any_kind_of_model_on_the_hub_may_be_stored_in_fp8(job, tmp_path, kind):
    folder, rows, spec = tmp_path / "base", None, {}
    if kind == "multimodal":
        save_multimodal_model(folder, "qwen3_5")
    else:
        save_tiny_model(folder, dtype=torch.bfloat16)
    if kind == "own code":
        (folder / "own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): ...")
        rewrite(folder, lambda name, weight: {name: weight}, auto_map={"AutoModelForCausalLM": "own.Own"})
        spec = {"model": {"trustRemoteCode": True}}
    elif kind == "classifier":
        rows, spec = labelled(5), {"task": "classify"}
    this = job(rows, shutil.copytree(folder, tmp_path / "plain"), **spec)
    runs = from_the_hub(this, tmp_path, store_in_fp8(folder)), this.run(output="unquantised")
    assert 0 < abs(runs[0].column("loss")[0] - runs[1].column("loss")[0]) < 0.03
    exported, expected = (load_file(run / "model/model.safetensors") for run in runs)
    assert {name: t.shape for name, t in exported.items()} == {name: t.shape for name, t in expected.items()}
    assert len({(run / "model/config.json").read_text() for run in runs}) == 1
