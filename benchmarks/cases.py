"""What the speed benchmark compares: each case's job, and each peer's settings."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
GSM8K = {"train": [{"path": "gsm8k-train.jsonl"}], "columns": {"prompt": "question", "completion": "answer"}}
TUNED = {"trl": "best", "liger_kernel": "best, with Liger", "unsloth": "best, with Unsloth"}


@dataclass(frozen=True)
class Peer:
    settings: dict[str, Any] = field(default_factory=dict)
    """The trainer's arguments that differ from its defaults."""
    native_weights: bool = True
    """In bfloat16 where the device has it. TRL's default is float32."""
    env: dict[str, str] = field(default_factory=dict)
    unsloth: bool = False
    is_tuned: bool = False
    """Whether it is set up for speed. The ratio is to the fastest of these."""


@dataclass(frozen=True)
class Case:
    spec: dict[str, Any]
    peers: dict[str, Peer]
    variants: tuple[str, ...] = ()
    """kubetune also takes a turn with each of these given to `--set`."""
    model: str | None = None
    """The random model that it trains, whichever the others do."""


def tuned_peers(rows: int, native_weights: bool = True, **settings: Any) -> dict[str, Peer]:
    """The peer at its best with so many rows at a time, by the package that adds to it."""
    settings |= {"per_device_train_batch_size": rows, "gradient_checkpointing": False}
    best = Peer(settings, native_weights, KEEP_MEMORY, is_tuned=True)
    peers = {"trl": best, "liger_kernel": replace(best, settings=settings | {"use_liger_kernel": True})}
    return peers | ({"unsloth": replace(best, unsloth=True)} if native_weights else {})


def cases(gpu: bool) -> dict[str, Case]:
    def best(rows_on_a_cpu: int, native_weights: bool = True, **settings: Any) -> dict[str, Peer]:
        peers = tuned_peers(16 if gpu else rows_on_a_cpu, native_weights, **settings)
        return {TUNED[name]: peer for name, peer in peers.items() if name == "trl" or (gpu and find_spec(name))}

    packed = best(2, padding_free=True)
    others = {"defaults": Peer(native_weights=False), "leanest": Peer({"per_device_train_batch_size": 1})}
    # peft builds every expert's whole matrix and its gradient in each pass, so it needs larger ones.
    on_experts = best(4, padding_free=True)
    if not gpu:
        on_experts["best, 8 rows at a time"] = tuned_peers(8, padding_free=True)["trl"]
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
        "experts": Case({"data": GSM8K}, on_experts | others, model="mixture"),
    }
