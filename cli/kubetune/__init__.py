"""The `kubetune` command, and the one function that programs import."""

from os import PathLike
from pathlib import Path
from typing import Any

__all__ = ["load_adapter"]


def load_adapter(folder: str | PathLike[str], model: Any | None = None) -> Any:
    """A transformers model with an exported `adapter/` on it, ready for inference. It loads MoRA, which peft cannot.

    The adapter goes onto `model`, in place, or else onto the base that its config names.
    """
    from kubetune_trainer.adapters.loader import load_adapter

    return load_adapter(Path(folder), model)
