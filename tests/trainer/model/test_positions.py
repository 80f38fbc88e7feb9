"""ALiBi, BiPE and RoPE scaling, against their definitions written out token by token."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm, silu
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, DynamicCache

import kubetune
from kubetune_api.errors import InputError
from kubetune_trainer.data.rows import Row
from kubetune_trainer.inputs import pinning
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.positions.config import find_separators
from kubetune_trainer.model.positions.modeling_positioned_llama import Alibi, alibi_slopes, segment_indices
from kubetune_trainer.model.variants import open_model_source
from tests.support.commands import Command
from tests.support.faults import MidStep, power_cut
from tests.support.jobs import GRADIENT_STEP, Job, digest, sums
from tests.support.models import tiny_tokenizer
from tests.support.reference import assert_gives, stock_logits, stock_model

pytestmark = pytest.mark.sampled

VARIANTS = ("alibi", "bipe-rope", "bipe-alibi")
SIX_HEADS = {"hidden_size": 48, "num_attention_heads": 6}
SIX_SLOPES = [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
TEXT = tiny_tokenizer().encode("It is 3. Say the word.\n\nWhat is 1 plus 2? It is 3. Say it again")
STOP, NEWLINE = tiny_tokenizer().encode(".\n", add_special_tokens=False)
TABLE = "model.intra_segment.weight"


def scratch(positions, **config):
    return {"fromScratch": True, "positions": positions, "config": SIX_HEADS | config}


def scaled(kind, **model):
    return {"ropeScaling": {"type": kind, "factor": 4}, "config": {"max_position_embeddings": 64}} | model


@pytest.fixture
def base(job):
    def make(model, base=None, **spec):
        manifest = job(base=base, model=model, **spec).manifest
        return open_model_source(manifest, pinning.pin(manifest))

    return make


def row(ids):
    return Row(np.array(ids), np.array(ids))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def plain_indices(ids, separators):
    segments, places, segment, place = [], [], 0, 0
    for token in ids:
        segments.append(segment)
        places.append(place)
        segment, place = (segment + 1, 0) if token in separators else (segment, place + 1)
    return torch.tensor(segments), torch.tensor(places)


def plain_logits(model, ids):
    """A Llama of six heads of width 8, on two key-value heads, from its weights alone."""
    config, weights = model.config, dict(model.named_parameters(remove_duplicate=False))
    x, where, slopes = weights["model.embed_tokens.weight"][ids], torch.arange(len(ids)), torch.tensor(SIX_SLOPES)
    if config.positions != "alibi":
        where, places = plain_indices(ids, config.separator_token_ids)
        x, slopes = x + weights[TABLE][places.clamp(max=len(weights[TABLE]) - 1)], slopes * config.segment_distance
    turn = torch.exp(1j * where[:, None] * 10000 ** (-torch.arange(4) / 4))
    future = torch.ones(len(ids), len(ids)).triu(1).bool()

    def rotated(head):
        turned = torch.complex(head[:, :4], head[:, 4:]) * turn
        return torch.cat([turned.real, turned.imag], dim=1)

    def norm(x, name):
        return rms_norm(x, [48], weights[f"{name}.weight"], config.rms_norm_eps)

    for layer in ("model.layers.0", "model.layers.1"):
        normed, heads = norm(x, f"{layer}.input_layernorm"), []
        q, k, v = (linear(normed, weights[f"{layer}.self_attn.{name}_proj.weight"]).split(8, 1) for name in "qkv")
        for h in range(6):
            if config.positions == "bipe-rope":
                scores = rotated(q[h]) @ rotated(k[h // 3]).T / math.sqrt(8)
            else:
                scores = q[h] @ k[h // 3].T / math.sqrt(8) - slopes[h] * (where[:, None] - where[None, :])
            heads.append(scores.masked_fill(future, -math.inf).softmax(1) @ v[h // 3])
        x = x + linear(torch.cat(heads, 1), weights[f"{layer}.self_attn.o_proj.weight"])
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up, down = (weights[f"{layer}.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        x = x + linear(silu(linear(normed, gate)) * linear(normed, up), down)
    return linear(norm(x, "model.norm"), weights["lm_head.weight"])


# Indices and slopes


def test_indices_restart_with_each_row_and_pass_over_padding():
    ids = torch.tensor([[7, 8, STOP, 9, NEWLINE, NEWLINE, 7, 8]])
    expected = [[0, 0, 0, 1, 1, 2, 3, 3], [0, 1, 2, 0, 1, 0, 0, 1]]
    both = segment_indices(ids.repeat(1, 2), torch.arange(8).repeat(1, 2), [STOP, NEWLINE])
    assert [indices[0].tolist() for indices in both] == [indices * 2 for indices in expected]

    padded, positions = torch.full((1, 12), STOP), torch.tensor([[-1, -1, 0, 1, -1, 2, -1, 3, 4, 5, 6, 7]])
    padded[positions >= 0] = ids
    assert [each[positions >= 0].tolist() for each in segment_indices(padded, positions, [STOP, NEWLINE])] == expected


def test_slopes():
    assert alibi_slopes(6).tolist() == SIX_SLOPES
    assert alibi_slopes(8).tolist() == [2**-n for n in range(1, 9)]
    assert alibi_slopes(1).tolist() == [2**-8]


@pytest.mark.parametrize("prefix_space", [False, True])
def test_separators_come_from_the_tokenizer(prefix_space):
    tokenizer = tiny_tokenizer(prefix_space=prefix_space)
    tokenizer.add_tokens(["etc.", ".com"])
    separators = find_separators(tokenizer)
    assert {"</s>", ".", "etc."} <= set(tokenizer.convert_ids_to_tokens(separators))
    assert not {"<s>", ".com", "?"} & set(tokenizer.convert_ids_to_tokens(separators))
    for text in ("It rains. We stay.", "It rains\nWe stay", "It is 3. It is 3."):
        ids = torch.tensor([tokenizer.encode(text)])
        assert segment_indices(ids, torch.arange(ids.shape[1])[None], separators)[0].unique().tolist() == [0, 1]


def test_the_table_has_a_row_for_each_position_of_the_training_length(base):
    shape = {"intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12, "num_key_value_heads": 12}
    model = {"name": "llama-250m", "fromScratch": True, "config": shape | {"vocab_size": 32000}}
    model["tokenizer"] = base({}).location

    def parameters(positions, **spec):
        with torch.device("meta"):
            return base(model | {"positions": positions}, **spec).load().num_parameters()

    assert parameters("rope") == parameters("alibi") == 162_417_408
    assert parameters("bipe-rope") == 162_417_408 + 786_432
    assert parameters("bipe-alibi", data={"maxLength": 100}) == 162_417_408 + 100 * 768


# The model


@pytest.mark.parametrize("positions", VARIANTS)
def test_rows_end_to_end_have_the_plain_logits_and_gradients(base, positions):
    """The long row is past the trained length, has a segment longer than the table, and takes several blocks."""
    model = base(scratch(positions, max_position_embeddings=16)).load().requires_grad_(True)
    rows = [TEXT, TEXT * 9 + [9] * 40 + TEXT * 9, TEXT[4:9]]
    assert len(rows[1]) > 512
    expected = torch.cat([plain_logits(model, ids) for ids in rows])
    assert_close(torch.cat([stock_logits(model, ids) for ids in rows]), expected)

    decoder = DecoderRunner(model, torch.float32)
    assert not decoder.padded
    logits = decoder.head.logits(decoder.hidden_states([row(ids) for ids in rows]))
    assert_close(logits, expected)
    ours, plain = (torch.autograd.grad(each.logsumexp(1).mean(), model.parameters()) for each in (logits, expected))
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-4)


def test_the_settings_of_bipe_are_in_model_config(base):
    default = base(scratch("bipe-alibi")).config
    assert (default.segment_distance, default.separator_token_ids) == (96, find_separators(tiny_tokenizer()))
    settings = {"segment_distance": 3, "separator_token_ids": [NEWLINE], "max_segment_length": 5}
    model = base(scratch("bipe-alibi", **settings)).load()
    assert {key: getattr(model.config, key) for key in settings} == settings
    assert_close(stock_logits(model, TEXT), plain_logits(model, TEXT))


@pytest.mark.parametrize("positions", VARIANTS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_attention_crosses_segments_but_never_looks_ahead_or_into_another_row(base, positions, attention):
    model = base(scratch(positions)).load().eval()
    model.set_attn_implementation(attention)
    ids = [7, 8, 9, STOP, 10, STOP, 11, 12]
    packed = torch.tensor([ids + ids, [7, 8, 20, *ids[3:], *ids]])
    one, other = model(packed, position_ids=torch.arange(8).repeat(1, 2), use_cache=False).logits
    assert torch.equal(one[:2], other[:2])
    assert (one[6:8] - other[6:8]).abs().amax(1).min() > 1e-3
    assert_close(other[8:], plain_logits(model, ids))
    assert_close(model(torch.tensor([ids]), use_cache=False).logits[0], plain_logits(model, ids))


def test_alibi_keeps_no_bias_for_the_backward_pass_and_draws_the_same_dropout_again():
    query, key = torch.randn(2, 1, 2, 1024, 4, generator=torch.Generator().manual_seed(0))
    value, saved = torch.ones_like(key, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()) or tensor, lambda t: t):
        output = Alibi(alibi_slopes(2), torch.arange(1024)[None]).attend(query, key, value, None, 0.5, None)
    assert sum(saved) <= 4 * query.numel()
    weights = torch.rand_like(output)
    (gradient,) = torch.autograd.grad(output, value, weights)
    assert gradient.sum().item() == pytest.approx((output * weights).sum().item(), rel=1e-5)  # It is linear in value.


def test_a_classifier_reads_the_same_body(base, tmp_path):
    model = base(scratch("bipe-alibi")).load()
    model.save_pretrained(tmp_path / "saved")
    classifier, ids = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved"), torch.tensor([TEXT])
    assert_close(classifier(ids).logits, classifier.score(model.model(ids).last_hidden_state[:, -1]))


# Generation

PROMPTS = [TEXT[:14], TEXT[:3], TEXT[2 : TEXT.index(STOP) + 1]]
# A third of the vocabulary, the pad token included, so that a random model's sequences fall into different segments.
MANY_SEPARATORS = {"separator_token_ids": [STOP, *range(1, 320, 3)], "segment_distance": 2}


def left_padded(prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[1] * (width - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != 1).long()}


@pytest.fixture(params=VARIANTS)
def speaker(request, base):
    model = base(scratch(request.param)).load().eval()
    model.config.update(MANY_SEPARATORS)
    model.generation_config.update(eos_token_id=None, pad_token_id=1, max_new_tokens=8, return_dict_in_generate=True)
    return model


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_a_left_padded_batch_generates_the_plain_logits(speaker, options):
    for prompts in (PROMPTS, PROMPTS[:1]):
        output = speaker.generate(**left_padded(prompts), output_logits=True, **options)
        for prompt, ids, logits in zip(prompts, output.sequences, torch.stack(output.logits, 1), strict=True):
            assert_close(logits, plain_logits(speaker, prompt + ids[-8:-1].tolist())[-8:])


def test_beams_take_their_segments_with_them(speaker):
    beams = {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 0.0, "output_scores": True}
    output = speaker.generate(**left_padded(PROMPTS), **beams)
    assert (output.beam_indices.diff() != 0).any()
    for index, (ids, score) in enumerate(zip(output.sequences[:, -8:], output.sequences_scores, strict=True)):
        logits = plain_logits(speaker, PROMPTS[index // 4] + ids[:-1].tolist())[-8:]
        assert_close(score, logits.log_softmax(1).gather(1, ids[:, None]).sum())


def test_a_cache_takes_several_tokens_at_once_and_can_be_cropped(speaker):
    cache, ids = DynamicCache(), TEXT * 11
    speaker(torch.tensor([[*ids[:10], STOP, STOP]]), cache=cache)
    cache.crop(-2)
    assert_close(speaker(torch.tensor([ids[10:]]), cache=cache).logits[0], plain_logits(speaker, ids)[10:])


# RoPE scaling


def frequencies(model, tokens):
    """And the factor on cos and sin."""
    cos, sin = model.model.rotary_emb(torch.zeros(1), torch.arange(tokens)[None])
    return torch.atan2(sin, cos)[0, 1, :4].tolist(), cos[0, 0, 0].item()


@pytest.mark.parametrize(
    ("kind", "stated_length", "expected", "factor"),
    [
        ("linear", 256, [0.25, 0.025, 0.0025, 0.00025], 1),
        ("dynamic", 64, [1, 0.042529, 0.0018087, 0.000076923], 1),
        ("yarn", 256, [1, 0.0625, 0.0025, 0.00025], 1.1386),
    ],
)
@pytest.mark.parametrize("model", [{}, {"fromScratch": True, "positions": "bipe-rope"}], ids=["rope", "bipe-rope"])
def test_scaled_frequencies(base, tmp_path, model, kind, stated_length, expected, factor):
    this = base(scaled(kind, **model))
    assert (this.max_length, this.config.max_position_embeddings) == (256, stated_length)
    this.load().save_pretrained(tmp_path / "saved")
    for each in (this.load(), this.load(tmp_path / "saved")):
        assert frequencies(each, 256) == (pytest.approx(expected, rel=1e-4), pytest.approx(factor, rel=1e-4))


def test_scaling_keeps_the_base_frequency_of_the_model(base, tiny):
    model = base({"ropeScaling": {"type": "linear", "factor": 2}}, tiny("qwen2", rope_theta=256.0)).load()
    assert frequencies(model, 2)[0] == pytest.approx([1 / 2, 1 / 8, 1 / 32, 1 / 128])


def test_under_dynamic_scaling_a_row_depends_on_no_other(base, tiny):
    this, lengths = base(scaled("dynamic")), [200, 100, 64, 30]
    rows, decoder = [(TEXT * 9)[:length] for length in lengths], DecoderRunner(this.load(), torch.float32)
    for batch in ([0, 1, 2], [2, 3]):
        logits = decoder.head.logits(decoder.hidden_states([row(rows[index]) for index in batch]))
        assert_close(logits, torch.cat([stock_logits(this.load(), rows[index]) for index in batch]))
    unscaled = stock_model(tiny())
    assert_gives(unscaled, stock_logits(this.load(), rows[2]), rows[2])
    assert (stock_logits(unscaled, rows[1]) - stock_logits(this.load(), rows[1])).abs().max() > 0.01


# Whole runs


def resumed(this, probe=TEXT):
    """A run that was killed on the way, and the logits of its live model. It ends as an unbroken one does."""
    this.start(fault=MidStep(5, power_cut)).expect(-signal.SIGKILL)
    run, logits = this.train(probe=probe)
    assert run.outcome == this.run(output="unbroken").outcome
    return run, logits


SIX_STEPS = {"training": {"maxSteps": 6}, "checkpoint": {"every": 3}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    """For each variant, a run from scratch and the logits of its live model."""
    data = {"trainOnPrompt": True}
    return {
        each: Job(tmp_path_factory.mktemp(each), tiny(), model=scratch(each), data=data).train(probe=TEXT)
        for each in VARIANTS
    }


WITHOUT_KUBETUNE = """
import json, sys
sys.modules.update(dict.fromkeys(["kubetune", "kubetune_api", "kubetune_trainer"]))
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

batch, results = {name: torch.tensor(value) for name, value in json.loads(sys.argv[1]).items()}, []
for folder in sys.argv[2:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    output = model.generate(
        **batch, max_new_tokens=6, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    words = AutoTokenizer.from_pretrained(folder, trust_remote_code=True).encode("It is 3.")
    results.append((words, output.sequences[:, -6:-1], torch.stack(output.logits, 1)))
torch.save(results, "results.pt")
"""


@pytest.mark.long
def test_an_export_generates_where_kubetune_cannot_be_imported(trained, tmp_path):
    batch = json.dumps({name: value.tolist() for name, value in left_padded(PROMPTS).items()})
    command = [sys.executable, "-c", WITHOUT_KUBETUNE, batch, *(run / "model" for run, _ in trained.values())]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_MODULES_CACHE": str(tmp_path)}, check=True)
    for (run, live), (words, new, logits) in zip(trained.values(), torch.load(tmp_path / "results.pt"), strict=True):
        model = stock_model(run / "model")
        assert words == tiny_tokenizer().encode("It is 3.")
        assert_close(plain_logits(model, TEXT), live)
        for index, prompt in enumerate(PROMPTS):
            assert_close(logits[index], plain_logits(model, prompt + new[index].tolist())[-6:])


def test_remora_from_scratch_resumes_and_exports(job, tmp_path):
    spec = {"adapter": {"type": "mora", "rank": 4, "dropout": 0.1}, "relora": {"every": 2}} | SIX_STEPS
    run, logits = resumed(job(model=scratch("bipe-alibi", attention_dropout=0.1), **spec))
    assert_gives(stock_model(run / "model"), logits, TEXT)
    assert_gives(kubetune.load_adapter(run / "adapter"), logits, TEXT)
    Command("export", run.path, "--output", tmp_path / "again").expect(0)
    assert digest(tmp_path / "again") == digest(run / "model")


@pytest.mark.parametrize(
    ("positions", "adapter", "model"),
    [("bipe-rope", "lora", {}), ("bipe-alibi", "dora", {"quantization": "nf4"})],
)
def test_an_adapter_on_an_export_trains_the_table_and_runs_none_of_its_code(
    job, trained, tmp_path, positions, adapter, model
):
    start = shutil.copytree(trained[positions][0] / "model", tmp_path / "start")
    (code,) = start.glob("*.py")
    code.write_text("raise SystemExit('the code of the folder ran')")
    run, logits = job(base=start, model=model, adapter={"type": adapter}).train(probe=TEXT)

    before, after = (load_file(folder / "model.safetensors") for folder in (start, run / "model"))
    assert not torch.equal(before[TABLE], after[TABLE])
    assert torch.equal(before["model.embed_tokens.weight"], after["model.embed_tokens.weight"])
    assert (run / "model" / code.name).read_text() == (trained[positions][0] / "model" / code.name).read_text()
    assert_gives(stock_model(run / "model"), logits, TEXT)
    assert_gives(kubetune.load_adapter(run / "adapter"), logits, TEXT)
    if not model:
        assert_gives(peft.PeftModel.from_pretrained(stock_model(start), run / "adapter"), logits, TEXT)


def test_two_processes_take_the_step_that_one_takes(job):
    this = job(sums(4), model=scratch("bipe-alibi", attention_dropout=0.1), training=GRADIENT_STEP)
    one, two = this.run(), this.run("--processes", 2, output="two")
    torch.testing.assert_close(*(load_file(run / "model/model.safetensors") for run in (one, two)), atol=1e-5, rtol=0)


def test_a_dynamically_scaled_run_resumes_and_exports(job, tiny):
    model = {"ropeScaling": {"type": "dynamic", "factor": 8}}
    this = job(base=tiny(max_position_embeddings=16), model=model, **SIX_STEPS)
    assert len({len(each.input_ids) for each in this.encoded()[0] if len(each.input_ids) > 16}) > 4
    run, logits = resumed(this)
    assert_gives(stock_model(run / "model"), logits, TEXT)
    assert_gives(kubetune.load_adapter(run / "adapter"), logits, TEXT)


# What is refused

LINEAR = {"ropeScaling": {"type": "linear", "factor": 2}}


@pytest.mark.parametrize(
    ("architecture", "model", "message"),
    [
        ("llama", {"positions": "alibi"}, "model.positions: .* trained with rope.* Set model.fromScratch"),
        ("qwen2", scratch("bipe-rope"), "model.positions: bipe-rope needs the Llama architecture"),
        ("gpt2", {"positions": "rope"}, "model.positions: rope needs a model that has RoPE"),
        ("gpt2", LINEAR, "model.ropeScaling: .* has no RoPE to scale"),
        ("gemma3_text", LINEAR, "model.ropeScaling: .* for each kind of layer"),
        ("llama", LINEAR | {"config": {"rope_parameters": {"rope_type": "linear", "factor": 2}}}, "already scaled"),
        ("llama", scratch("bipe-rope", segment_distance=3), "model.config.segment_distance does not apply"),
        ("llama", scratch("alibi", separator_token_ids=[3]), "model.config.separator_token_ids does not apply"),
        ("llama", scratch("alibi", rope_parameters={"rope_theta": 5}), "model.config.rope_parameters does not apply"),
        ("llama", scratch("bipe-rope", separator_token_ids=[320]), "model.config.separator_token_ids must list"),
        ("llama", scratch("bipe-rope", separator_token_ids=[]), "model.config.separator_token_ids must list"),
        ("llama", scratch("bipe-rope", separator_token_ids=["."]), "(?s)model.config.*separator_token_ids"),
        ("llama", scratch("bipe-rope", max_segment_length=0), "model.config.max_segment_length must be above 0"),
        ("llama", scratch("bipe-alibi", segment_distance=-1), "model.config.segment_distance must be above 0"),
    ],
)
def test_refused(base, tiny, architecture, model, message):
    with pytest.raises(InputError, match=message):
        base(model, tiny(architecture))


def test_what_an_export_can_become(base, trained):
    export = trained["bipe-alibi"][0] / "model"
    for model, message in (
        ({"positions": "rope"}, "model.positions: .* trained with bipe-alibi"),
        ({"config": {"positions": "bipe-rope"}}, "set model.positions instead"),
        (LINEAR, "model.ropeScaling: .* has bipe-alibi positions"),
    ):
        with pytest.raises(InputError, match=message):
            base(model, export)
    longer = base({"positions": "bipe-alibi", "config": {"max_position_embeddings": 1024}}, export)
    assert longer.max_length == 1024
    assert_gives(longer.load(), trained["bipe-alibi"][1], TEXT)
    plain = base({"fromScratch": True, "positions": "rope"}, export).config
    assert type(AutoModelForCausalLM.from_config(plain)).__name__ == "LlamaForCausalLM"
    assert not {"auto_map", "positions", "separator_token_ids"} & plain.to_dict().keys()
