"""The optimizer, with its state as plain named tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from kubetune_api.spec import Spec
from kubetune_trainer.schedule import multiplier, warmup_steps


class Optimizer:
    def __init__(self, parameters: dict[str, nn.Parameter], spec: Spec, total_steps: int) -> None:
        self._parameters, self._training, self._total = parameters, spec.training, total_steps
        self._peak, self._warmup = spec.learning_rate, warmup_steps(spec.training, total_steps)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": spec.training.weight_decay},
            {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0.0},  # biases and norms
        ]
        self._inner: torch.optim.Optimizer
        if spec.training.optimizer == "sgd":
            self._inner = torch.optim.SGD(groups)
        else:
            first, second = spec.training.betas
            self._inner = torch.optim.AdamW(groups, betas=(first, second), eps=spec.training.epsilon, fused=True)

    def update(self, step: int) -> float:
        """Apply the gradients of a step, counted from 1. Returns the learning rate that it used."""
        rate = self._peak * multiplier(self._training, step - 1, self._warmup, self._total)
        for group in self._inner.param_groups:
            group["lr"] = rate
        self._inner.step()
        return rate

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}:{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._inner.state.get(parameter, {}).items()
        }

    def load(self, tensors: dict[str, Tensor]) -> None:
        for label, value in tensors.items():
            name, _, key = label.rpartition(":")
            parameter = self._parameters[name]
            self._inner.state[parameter][key] = value.to(parameter.device, copy=True)
