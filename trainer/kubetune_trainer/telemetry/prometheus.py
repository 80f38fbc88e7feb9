"""The trainer's Prometheus series."""

import time

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge

from kubetune_api.records import EvaluationRecord, Measurement, StepRecord
from kubetune_trainer.runtime import hardware
from kubetune_trainer.runtime.world import World
from kubetune_trainer.telemetry.events import Checkpointed, Event, Merged, Started
from kubetune_trainer.telemetry.history import History

_GAUGES = {
    "train_step": "Optimizer steps done.",
    "train_planned_steps": "Optimizer steps in the whole run.",
    "train_loss": "Training loss of the last step.",
    "train_learning_rate": "Learning rate of the last step.",
    "train_gradient_norm": "Gradient norm of the last step, before clipping.",
    "train_step_duration_seconds": "Duration of the last step.",
    "train_tokens_per_second": "Tokens per second in the last step, over all ranks.",
    "train_memory_peak_bytes": "Peak memory of rank 0's device.",
    "train_model_flops_utilization_ratio": "MFU: the model's matmul FLOPs as a share of the measured peak.",
    "checkpoint_step": "Step of the newest checkpoint, or 0 before the first.",
    "checkpoint_duration_seconds": "Time that the last checkpoint took.",
    "checkpoint_pause_seconds": "Time that training stood still for the last checkpoint.",
    "checkpoint_size_bytes": "Size of the last checkpoint.",
    "checkpoint_timestamp_seconds": "When the last checkpoint was complete.",
    "eval_step": "Step of the last evaluation.",
    "eval_loss": "Loss of the last evaluation.",
}
_TASK_METRICS = {
    "perplexity": "Perplexity",
    "accuracy": "Accuracy",
    "f1": "Macro F1",
    "reward_margin": "Mean reward margin",
    "reward_accuracy": "Share of pairs with a positive margin",
    "forget_loss": "Loss on the forget rows",
    "retain_loss": "Loss on the retain rows",
    "reward": "Mean reward",
    "reward_std": "Mean standard deviation of a group's rewards",
    "completion_tokens": "Mean tokens in a generated reply",
    "truncated_ratio": "Share of cut-off replies",
    "kl": "KL divergence from the starting model",
}
_GAUGES |= {f"train_{name}": f"{meaning} of the last step." for name, meaning in _TASK_METRICS.items()}
_GAUGES |= {f"eval_{name}": f"{meaning} of the last evaluation." for name, meaning in _TASK_METRICS.items()}


class PrometheusMetrics:
    def __init__(self, registry: CollectorRegistry, world: World, dtype: torch.dtype, flops: tuple[int, int]) -> None:
        self._registry, self._device = registry, world.device
        self._gauges: dict[str, Gauge] = {}
        self._tokens = Counter("kubetune_train_tokens", "Tokens trained on by this attempt.", registry=registry)
        self._saves = Counter("kubetune_checkpoint_saves", "Checkpoints written by this attempt.", registry=registry)
        self._merges = Counter("kubetune_relora_merges", "ReLoRA merges in the whole run.", registry=registry)
        # A user's name is a label's value: as a part of a series' name it could be invalid, or be one of ours.
        self._scorers = {
            prefix: Gauge(
                f"kubetune_{prefix}_metric", f"A scorer's mean in the last {what}.", ["name"], registry=registry
            )
            for prefix, what in {"train": "step", "eval": "evaluation"}.items()
        }
        self._flops = flops
        self._peak_flops = world.size * hardware.matmul_flops_per_second(world.device, dtype)

    def on_event(self, event: Event, history: History) -> None:
        match event:
            case Started(checkpoint):
                self._merges.inc(event.merges)
                self._set(train_step=history.step, train_planned_steps=history.total_steps)
                self._set(checkpoint_step=checkpoint.step if checkpoint else 0)
            case StepRecord():
                flops = event.tokens * self._flops[0] + event.supervised_tokens * self._flops[1]
                self._tokens.inc(event.tokens)
                self._set(
                    train_step=event.step,
                    train_loss=event.loss,
                    train_learning_rate=event.learning_rate,
                    train_gradient_norm=event.grad_norm,
                    train_step_duration_seconds=event.seconds,
                    train_tokens_per_second=event.tokens / event.seconds,
                    train_memory_peak_bytes=hardware.peak_memory_bytes(self._device),
                    train_model_flops_utilization_ratio=flops / event.seconds / self._peak_flops,
                )
                self._set_metrics("train", event)
            case Merged():
                self._merges.inc()
            case EvaluationRecord(split="validation"):
                self._set(eval_step=event.step, eval_loss=event.loss)
                self._set_metrics("eval", event)
            case Checkpointed():
                self._saves.inc()
                self._set(
                    checkpoint_step=event.checkpoint.step,
                    checkpoint_duration_seconds=event.seconds,
                    checkpoint_pause_seconds=event.paused,
                    checkpoint_size_bytes=event.bytes,
                    checkpoint_timestamp_seconds=time.time(),
                )

    def close(self) -> None:
        pass

    def _set_metrics(self, prefix: str, record: Measurement) -> None:
        self._set(**{f"{prefix}_{name}": value for name, value in record.task_metrics.items()})
        for name, value in (record.metrics or {}).items():
            self._scorers[prefix].labels(name).set(value)

    def _set(self, **values: float) -> None:
        """Set gauges. Each appears with its first value: a loss of 0 before the first step would be a false one."""
        for name, value in values.items():
            if name not in self._gauges:
                self._gauges[name] = Gauge(f"kubetune_{name}", _GAUGES[name], registry=self._registry)
            self._gauges[name].set(value)
