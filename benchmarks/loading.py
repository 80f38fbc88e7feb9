"""The host memory that loading a mixture of experts takes, and the error of packing weights that were packed before.

python benchmarks/loading.py
"""

import sys
import tempfile
from pathlib import Path

import torch
from measuring import measure
from transformers import AutoConfig, AutoModelForCausalLM

from kubetune_trainer.model.weights.quantization import Quantization

CPU = torch.device("cpu")
IMPORTS = """
import sys, torch, transformers.models.qwen3_moe.modeling_qwen3_moe
from transformers import AutoConfig, AutoModelForCausalLM
from kubetune_trainer.model.weights.loading import from_pretrained
from kubetune_trainer.runtime.paging import release
folder = sys.argv[1]
"""
LOADERS = {
    "transformers": "model = AutoModelForCausalLM.from_pretrained(folder)",
    "kubetune": "model, _ = from_pretrained(AutoModelForCausalLM, folder, AutoConfig.from_pretrained(folder))",
}
# As on the way to a GPU, each weight is read and nothing of it is kept.
READ = "\nfor weight in model.parameters(): weight.max(); release(weight.data)"


def load_a_mixture(folder: Path) -> None:
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 16, "num_hidden_layers": 24}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", vocab_size=1024, **sizes))
    for weight in model.bfloat16().to_empty(device="cpu").parameters():
        weight.data.fill_(1)
    model.save_pretrained(folder)
    del model, weight
    print(f"{sum(path.stat().st_size for path in folder.iterdir()) >> 20:,} MiB of weights. Beyond the imports:")
    # A child's peak starts at that of the process that forked it, so each reports its own.
    report = "\nprint(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    for name, code in LOADERS.items():
        lines = measure(sys.executable, "-c", IMPORTS + report + "\n" + code + READ + report, folder).output.split()
        print(f"{name}: {int(lines[-1]) - int(lines[0]) >> 10:,} MiB")


def as_mxfp4(matrix: torch.Tensor) -> torch.Tensor:
    blocks, levels = matrix.unflatten(1, (-1, 32)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales = (blocks.abs().amax(-1, keepdim=True).log2().floor() - 2).exp2()
    nearest = ((blocks / scales).abs()[..., None] - levels).abs().argmin(-1)
    return (levels[nearest] * blocks.sign() * scales).flatten(1)


def as_fp8(matrix: torch.Tensor) -> torch.Tensor:
    blocks = matrix.view(len(matrix) // 128, 128, -1, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).view_as(matrix)


def pack_again() -> None:
    matrix, kinds = 0.02 * torch.randn(512, 1024, generator=torch.Generator().manual_seed(0)), ("nf4", "int8")
    forms = {"bfloat16": matrix, "FP8": as_fp8(matrix), "MXFP4": as_mxfp4(matrix)}
    print("| Stored in | nf4 | int8 |\n|---|---|---|")
    for name, stored in (forms | {kind: Quantization(kind).round_trip(matrix, CPU) for kind in kinds}).items():
        unpacked = stored.bfloat16().float()
        errors = [(Quantization(kind).round_trip(unpacked, CPU) - unpacked).norm() / unpacked.norm() for kind in kinds]
        print(f"| {name} | {errors[0]:.1%} | {errors[1]:.1%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        load_a_mixture(Path(name))
    pack_again()
