"""The optimizer, with its state as plain named tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kubetune_api.spec import Spec
from kubetune_trainer.bnb import bitsandbytes
from kubetune_trainer.schedule import Schedule


class Optimizer:
    def __init__(self, parameters: dict[str, Tensor], spec: Spec, total_steps: int) -> None:
        self.parameters, self._schedule = parameters, Schedule(spec, total_steps)
        self._peak: float = spec.value("training", "learningRate")
        training, grouped = spec.training, dict[tuple[float, float], list[Tensor]]()
        for name, parameter in parameters.items():
            decay = training.weight_decay if parameter.ndim > 1 else 0.0  # Biases and norms have none.
            boost = spec.adapter.lora_plus_ratio if name.endswith(".lora_B") else 1.0
            grouped.setdefault((decay, boost), []).append(parameter)
        groups = [{"params": group, "weight_decay": decay, "boost": boost} for (decay, boost), group in grouped.items()]
        adam: dict[str, Any] = {"betas": tuple(training.betas), "eps": training.epsilon}
        self._inner: torch.optim.Optimizer
        match training.optimizer:
            case "adamw":
                self._inner = torch.optim.AdamW(groups, fused=True, **adam)
            case "adamw8bit":
                self._inner = bitsandbytes().optim.AdamW8bit(groups, **adam)
            case "sgd":
                self._inner = torch.optim.SGD(groups)

    def update(self, step: int) -> float:
        """Apply the gradients of a step, counted from 1. Returns the learning rate that it used."""
        rate = self._peak * self._schedule.multiplier(step - 1)
        for group in self._inner.param_groups:
            group["lr"] = rate * group["boost"]
        self._inner.step()
        return rate

    def forget(self, parameters: Iterable[Tensor]) -> None:
        """Drop their moments and their step counts."""
        for parameter in parameters:
            self._inner.state.pop(parameter, None)

    def tensors(self) -> dict[str, Tensor]:
        # bitsandbytes counts steps in a plain integer, and shares its small code tables between parameters.
        return {
            f"{name}:{key}": torch.as_tensor(value).clone() if key.startswith(("step", "qmap")) else value
            for name, parameter in self.parameters.items()
            for key, value in self._inner.state.get(parameter, {}).items()
        }

    def load(self, tensors: dict[str, Tensor]) -> None:
        for label, value in tensors.items():
            name, _, key = label.rpartition(":")
            parameter = self.parameters[name]
            is_count = value.dtype == torch.int64
            self._inner.state[parameter][key] = int(value) if is_count else value.to(parameter.device, copy=True)
