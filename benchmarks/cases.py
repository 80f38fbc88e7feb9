"""What the speed benchmark compares: each case's job, and each peer's settings."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
GSM8K = {"train": [{"path": "gsm8k-train.jsonl"}], "columns": {"prompt": "question", "completion": "answer"}}
SHAPES = {  # Llama 3.2 1B and Llama 3.1 8B
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}


@dataclass(frozen=True)
class Peer:
    settings: dict[str, Any] = field(default_factory=dict)
    """The trainer's arguments that differ from its defaults."""
    native_weights: bool = True
    """In bfloat16 where the device has it. TRL's default is float32."""
    env: dict[str, str] = field(default_factory=dict)
    unsloth: bool = False


@dataclass(frozen=True)
class Case:
    spec: dict[str, Any]
    peers: dict[str, Peer]
    variants: tuple[str, ...] = ()
    """kubetune also takes a turn with each of these given to `--set`."""


def cases(gpu: bool) -> dict[str, Case]:
    def best(rows_on_a_cpu: int, native_weights: bool = True, **settings: Any) -> dict[str, Peer]:
        settings |= {"per_device_train_batch_size": 16 if gpu else rows_on_a_cpu, "gradient_checkpointing": False}
        peers = {"best": Peer(settings, native_weights, KEEP_MEMORY)}
        if gpu and find_spec("liger_kernel"):
            peers["best, with Liger"] = Peer(settings | {"use_liger_kernel": True}, native_weights, KEEP_MEMORY)
        if gpu and find_spec("unsloth") and native_weights:
            peers["best, with Unsloth"] = Peer(settings, native_weights, KEEP_MEMORY, unsloth=True)
        return peers

    packed = best(2, padding_free=True)
    others = {"defaults": Peer(native_weights=False), "leanest": Peer({"per_device_train_batch_size": 1})}
    blocks = {"train": [{"path": "shakespeare.txt"}], "maxLength": 256}
    return {
        "lora": Case({"data": GSM8K}, packed | others),
        "dpo": Case(
            {"task": "dpo", "data": {"train": [{"path": "gsm8k-preferences.jsonl"}]}},
            best(1, precompute_ref_log_probs=True),
        ),
        "qlora": Case({"data": GSM8K, "model": {"quantization": "nf4"}}, packed),
        "full": Case({"data": GSM8K, "adapter": {"type": "none"}}, best(2, native_weights=False, padding_free=True)),
        "pretrain": Case({"task": "pretrain", "data": blocks, "adapter": {"type": "none"}}, best(2, False)),
        "mora": Case({"data": GSM8K, "adapter": {"type": "mora"}}, {}, ("adapter.type=lora",)),
        "dora": Case({"data": GSM8K, "adapter": {"type": "dora"}}, packed),
    }
