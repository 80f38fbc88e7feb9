"""The parameters of a model that is only read."""

from typing import Any

import torch

from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.model.source import ModelSource


def frozen_params(model: Any, source: ModelSource, device: torch.device, dtype: torch.dtype) -> TrainableParams:
    """Choose the layers that a job on `source` starts with, quantised as in that job, and let none of them train."""
    params = TrainableParams(model, source, None, device, dtype)
    for tensor in params.tensors().values():
        tensor.requires_grad_(False)
    params.fully_trained, params.new_rows = {}, {}
    if not source.manifest.spec.adapter.from_:  # A new adapter adds nothing to the model.
        params.layers = {}
    return params


def frozen_dtype(source: ModelSource, trained: torch.dtype) -> torch.dtype:
    """Return the type that the source names, or else the one in which the run trains."""
    name = source.manifest.spec.model.dtype
    return trained if name == "auto" else getattr(torch, name)
