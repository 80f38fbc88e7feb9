"""An adapter as peft stores it."""

import json
from pathlib import Path

from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from kubetune_trainer.adapters import Adapter
from kubetune_trainer.model.base import Base

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."


def write_peft_adapter(folder: Path, adapter: Adapter, base: Base) -> None:
    layers = adapter.layers
    tensors = {
        f"{PREFIX}{name}.{key}": tensor.detach().contiguous()
        for name, layer in layers.items()
        for key, tensor in layer.peft_tensors().items()
    }
    first = next(iter(layers.values()))
    config = first.peft_config() | {
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.location,
        "revision": base.commit,
        "target_modules": adapter.target_names(),
        "fan_in_fan_out": isinstance(first.base, Conv1D),
        "inference_mode": True,
    }
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
