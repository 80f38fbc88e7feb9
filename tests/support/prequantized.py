"""Tiny checkpoints in the quantised forms in which models are published, and transformers' reading of each."""

import json
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from kubetune_trainer.runtime.bnb import bitsandbytes
from tests.support.experts import MIXTURES
from tests.support.models import save_tiny_model, tiny_tokenizer

_BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}
FORMS = ("mxfp4", "fp8", *_BITSANDBYTES)


def save_prequantized(folder, form):
    if form in _BITSANDBYTES:
        plain = save_tiny_model(folder / "plain", "qwen2", dtype=torch.bfloat16)
        settings = BitsAndBytesConfig(**_BITSANDBYTES[form])
        AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, device_map="cpu").save_pretrained(
            folder
        )
        tiny_tokenizer().save_pretrained(folder)
        return folder
    if form == "mxfp4":  # As gpt-oss is published: with no dtype in its config.
        save_tiny_model(folder, "gpt_oss", dtype=torch.bfloat16, **MIXTURES["gpt_oss"], intermediate_size=64)
        return rewrite(folder, _as_mxfp4, quantization_config={"quant_method": "mxfp4"}, dtype=None)
    return store_in_fp8(save_tiny_model(folder, "qwen3_moe", dtype=torch.bfloat16, **MIXTURES["qwen3_moe"]))


def store_in_fp8(folder):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 4]}
    return rewrite(folder, _as_fp8, quantization_config=settings)


def rewrite(folder, convert, **settings):
    """Replace each tensor with what `convert` gives for its name and value, and update the config."""
    stored = load_file(folder / "model.safetensors")
    tensors = {new: tensor.clone() for item in stored.items() for new, tensor in convert(*item).items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


def _as_mxfp4(name, weight):
    if weight.ndim < 3:
        return {name: weight}
    (experts, inputs, outputs), generator = weight.shape, torch.Generator().manual_seed(len(name))
    draw = {"dtype": torch.uint8, "generator": generator}
    return {
        f"{name}_blocks": torch.randint(256, (experts, outputs, inputs // 32, 16), **draw),
        f"{name}_scales": torch.randint(120, 124, (experts, outputs, inputs // 32), **draw),
    }


def _as_fp8(name, weight):
    if not name.endswith("_proj.weight") or weight.ndim != 2:
        return {name: weight}
    blocks = weight.float().view(len(weight) // 8, 8, -1, 4)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).view_as(weight).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0]}


def four_bits_by_lookup():
    """In place of bitsandbytes' kernel, which under AVX-512 is wrong for rows as short as the tiny models'."""
    functional = bitsandbytes().functional

    def unpack(codes, scales, block, kind, shape, dtype):
        codes, count = codes.view(torch.uint8).flatten().long(), torch.Size(shape).numel()
        levels = functional.get_4bit_type(kind, "cpu")[torch.stack([codes >> 4, codes & 15], 1).flatten()[:count]]
        return (levels * scales.repeat_interleave(block)[:count]).to(dtype).view(shape)

    return mock.patch.object(torch.ops.bitsandbytes.dequantize_4bit, "default", unpack)


def unpacked_by_transformers(folder, form):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.bfloat16}
    if form in _BITSANDBYTES:
        with four_bits_by_lookup():
            return AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options).dequantize(torch.bfloat16)
    settings = Mxfp4Config(dequantize=True) if form == "mxfp4" else FineGrainedFP8Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, **options)
