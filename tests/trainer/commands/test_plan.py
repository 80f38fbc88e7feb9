"""`kubetune plan` against real runs, and what `auto` chooses. benchmarks/memory.py measures the memory."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig

from kubetune_api.manifest import load_manifest
from kubetune_trainer.commands.plan import Plan, Target
from tests.support.commands import Command
from tests.support.jobs import labelled, write_rows
from tests.support.models import tiny_tokenizer

EXAMPLES = Path(__file__).parents[3] / "examples/large"
GIB = 2**30


def shaped(kind, width, inner, layers, heads, vocabulary, **others):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": 8, "max_position_embeddings": 32768}
    return AutoConfig.for_model(
        kind, **sizes, **{"dtype": "bfloat16", "tie_word_embeddings": False} | attention | others
    )


# The published shapes of the models that the examples name.
QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
OSS_EXPERTS = {"num_local_experts": 32, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}}
SHAPES = {
    "qlora-8b": shaped("qwen3", 4096, 12288, 36, 32, 151936),
    **dict.fromkeys(["lora-70b", "qlora-70b"], shaped("llama", 8192, 28672, 80, 64, 128256)),
    "qwen3-30b-a3b": shaped(
        "qwen3_moe", 2048, 6144, 48, 32, 151936, head_dim=128, num_key_value_heads=4, **QWEN_EXPERTS
    ),
    "gpt-oss-20b": shaped("gpt_oss", 2880, 2880, 24, 64, 201088, head_dim=64, dtype=None, **OSS_EXPERTS),
}


@pytest.fixture
def plan_of(tmp_path):
    """An example's plan, with no weights at hand, and rows of the greatest length."""

    def plan(name, gpu_gib, *overrides):
        tiny_tokenizer().save_pretrained(tmp_path / "model")
        row = {"text": "7 " * 5000} if name == "relora-1b" else {"question": "?", "answer": "7 " * 5000}
        local = [f"data.train=[{{path: {write_rows(tmp_path / 'rows.jsonl', [row] * 32)}}}]", "data.validation=[]"]
        if name in SHAPES:
            SHAPES[name].save_pretrained(tmp_path / "model")
            local += [f"model.name={tmp_path / 'model'}", "data.columns={prompt: question, completion: answer}"]
        else:
            local += [f"model.tokenizer={tmp_path / 'model'}"]
        manifest = load_manifest(EXAMPLES / f"{name}.yaml", [*local, *overrides])
        return Plan(manifest, Target(gpu_memory=gpu_gib * GIB))

    return plan


@pytest.mark.parametrize(
    ("name", "gpu_gib", "volume_gib", "expected"),
    [
        ("qlora-8b", 24, 100, {"parameters": 8_190_735_360, "trainableParameters": 43_646_976, "strategy": "ddp"}),
        ("lora-70b", 80, 400, {"parameters": 70_553_706_496, "strategy": "fsdp", "shards": 8}),
        ("qlora-70b", 44, 400, {"strategy": "fsdp", "shards": 2}),
        ("qwen3-30b-a3b", 44, 200, {"parameters": 30_532_122_624, "strategy": "ddp"}),
        ("gpt-oss-20b", 24, 100, {"parameters": 20_914_757_184, "strategy": "ddp"}),
        ("relora-1b", 40, 100, {"steps": 20_000, "strategy": "ddp", "recompute": "nothing"}),
    ],
)
def test_each_large_example_fits_the_hardware_that_it_states(plan_of, name, gpu_gib, volume_gib, expected):
    assert f"--gpu-memory {gpu_gib}\n" in (EXAMPLES / f"{name}.yaml").read_text()
    plan = plan_of(name, gpu_gib).to_dict()
    assert {key: plan[key] for key in expected} == expected
    assert plan["fits"]
    assert plan["memory"]["total"] < gpu_gib * GIB
    download = 13 * GIB if name == "gpt-oss-20b" else 2 * plan["parameters"]
    assert plan["disk"]["total"] + download < volume_gib * GIB


def test_a_mixture_is_planned_by_its_packed_and_its_active_experts(plan_of):
    plan = plan_of("qwen3-30b-a3b", 44).to_dict()
    assert plan["memory"]["weights"] < 20 * GIB
    on_attention, on_an_expert = 16 * (2 * (2048 + 4096) + 2 * (2048 + 512)), 16 * (2048 + 1536 + 768 + 2048)
    assert plan["trainableParameters"] == 48 * (on_attention + 128 * on_an_expert)
    active = 2 * 2048 * (4096 + 512) + 128 * 2048 + 8 * 3 * 2048 * 768
    flops = 48 * (4 * active + 6 * (on_attention + 8 * on_an_expert))
    assert plan["flops"]["perToken"] == pytest.approx(flops, rel=1e-3)


def test_the_plan_says_what_becomes_of_a_quantised_checkpoint_and_counts_eager_attention(plan_of):
    plan = plan_of("gpt-oss-20b", 24, "data.maxLength=4096")
    assert "MXFP4. Its weights are unpacked to bfloat16, and packed again in nf4" in str(plan)
    assert "The merged export is an unquantised bfloat16 model" in str(plan)
    assert plan.to_dict()["memory"]["activations"] > 2 * 64 * 4096**2 * 4
    assert not plan.to_dict()["fits"]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ([], "more or larger devices or a lower data.maxLength"),
        (["model.quantization=int8"], "more or larger devices, a lower data.maxLength, or model.quantization: nf4"),
        (
            ["model.quantization=none", "adapter.type=none"],
            "more or larger devices, a lower data.maxLength, or an adapter",
        ),
        (
            ["cluster.gpusPerNode=2", "runtime={strategy: ddp, gradientCheckpointing: false, microBatchTokens: 9000}"],
            "larger devices, runtime.strategy: fsdp, runtime.gradientCheckpointing: true, "
            "or a lower runtime.microBatchTokens",
        ),
        (["adapter.rank=256"], "more or larger devices, a lower data.maxLength, or a lower adapter.rank"),
    ],
)
def test_the_advice_is_never_a_setting_that_is_on_or_cannot_be(plan_of, overrides, advice):
    assert f"That may not fit: use {advice}\n" in str(plan_of("qlora-8b", 8, *overrides))


def test_auto_splits_and_recomputes_no_more_than_it_must_and_says_why(plan_of):
    def chosen(gpu_gib, *overrides):
        plan = plan_of("lora-70b", gpu_gib, *overrides).to_dict()
        return plan["strategy"], plan["shards"], plan["recompute"], plan["fits"]

    assert chosen(1000) == ("ddp", 1, "nothing", True)
    assert chosen(48) == ("fsdp", 16, "blocks", True)
    assert chosen(80, "model.quantization=nf4") == ("ddp", 1, "blocks", True)
    told = str(plan_of("lora-70b", 16))
    assert "fsdp over 16, since the whole model would need" in told
    assert "That may not fit" in told


def test_auto_recomputes_before_it_settles_for_small_passes(plan_of):
    plan = plan_of("lora-70b", 80, "data.maxLength=1024", "training.batchSize=32", "cluster.nodes=1").to_dict()
    assert (plan["recompute"], plan["warnings"]) == ("blocks", [])
    assert plan["microBatchTokens"] >= 4096
    # With one short row for each GPU there is no larger pass to make room for.
    plan = plan_of("lora-70b", 80, "data.maxLength=512", "training.batchSize=16").to_dict()
    assert plan["recompute"] == "nothing"
    assert "A GPU gets about 512 tokens of each step" in plan["warnings"][0]
    assert (
        plan_of("lora-70b", 80, "data.maxLength=512", "runtime.microBatchTokens=512").to_dict()["recompute"]
        == "nothing"
    )


def test_dropout_and_dora_are_counted_where_they_apply(plan_of):
    def activations(*overrides):
        fixed = ("runtime={gradientCheckpointing: false, microBatchTokens: 1000}", "data.maxLength=1000")
        return plan_of("qlora-8b", 80, *fixed, *overrides).to_dict()["memory"]["activations"] // 1000 // (36 + 2)

    lora, width, inner = activations(), 4096, 12288
    assert activations("adapter.dropout=0.1") - lora == 3 * (3 * width + inner)
    assert activations("adapter.dropout=0.1", "adapter.targetModules=[q_proj, v_proj]") - lora == 3 * width
    assert activations("adapter.type=dora") - lora == 2 * (3 * width + 2 * 1024 + 2 * inner)


def test_the_host_holds_a_nodes_share_of_a_checkpoint_and_needs_time_to_write_it(plan_of):
    def full(*overrides):
        return plan_of("lora-70b", 80, "adapter.type=none", "cluster.nodes=4", *overrides).to_dict()

    plan = full()
    assert plan["shards"] == 32
    assert plan["hostMemory"]["checkpoint"] == 12 * plan["parameters"] // 4
    assert "raise cluster.terminationGracePeriodSeconds" in plan["warnings"][0]
    assert full("cluster.terminationGracePeriodSeconds=600")["warnings"] == []
    offloaded = full("runtime={strategy: deepspeed, deepspeed: {stage: 3, offload: true}}")["hostMemory"]
    assert offloaded["weights"] + offloaded["optimizer"] == 16 * plan["parameters"] // 4


def test_auto_compiles_a_long_run_unless_it_must_be_deterministic(plan_of, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert "compiled" in str(plan_of("relora-1b", 40))
    assert "compiled" not in str(plan_of("relora-1b", 40, "runtime.deterministic=true"))


def test_a_classifiers_head_has_a_place_for_each_label(job, bert):
    def parameters(rows):
        return Plan(job(rows, bert, task="classify").manifest, Target()).to_dict()["parameters"]

    two, three = labelled(2), labelled(5)
    assert parameters(three) - parameters(two) == AutoConfig.from_pretrained(bert).hidden_size + 1


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.mark.long
def test_the_plan_agrees_with_the_run(job, tiny):
    settings = {"relora": {"every": 2}, "training": {"epochs": 4}, "checkpoint": {"every": 2, "keep": 2}}
    this = job(base=tiny(hidden_size=128, intermediate_size=512), **settings)
    plan, told = json.loads(Command("plan", this.path, "--json").expect(0).out), this.start().expect(0).err
    run, disk = this.run_at(), plan["disk"]
    assert plan["steps"] == run.result["steps"]
    assert f"{plan['trainableParameters']:,} trainable parameters on a model of {plan['parameters']:,}" in told
    assert f"micro-batches of {plan['microBatchTokens']:,} tokens" in told
    # At the fullest there is one checkpoint more than is kept, and there are two snapshots more.
    assert disk["checkpoints"] == pytest.approx(3 * size_of(run / f"checkpoints/step-{12:08d}"), rel=0.05)
    assert disk["snapshots"] == pytest.approx(4 * size_of(run / f"snapshots/step-{10:08d}"), rel=0.05)
    assert [disk["model"], disk["adapter"]] == pytest.approx([size_of(run / "model"), size_of(run / "adapter")], 0.05)
