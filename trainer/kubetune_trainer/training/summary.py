"""Logs what will train before the first step, and warns of any setting that will not do what it seems to."""

import logging
from typing import Any

from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.adapters.selection import summary
from kubetune_trainer.model.source import ModelSource

log = logging.getLogger(__name__)


def log_plan(base: ModelSource, model: Any, adapter: TrainableParams, total_steps: int) -> None:
    """Log the summary. Call it before the adapter is installed."""
    spec, trained = base.manifest.spec, adapter.trained()
    count = sum(weight.numel() for weight in trained.values())
    log.info(f"{count:,} trainable parameters on a model of {model.num_parameters():,}; template {base.template.name}")
    if notice := base.unpacking_notice:
        log.info("%s", notice)
    if spec.model.train or spec.model.freeze or base.vision:
        log.info("Trained: %s", summary(trained, 100))
        log.info("Frozen: %s", summary((name for name in dict(model.named_parameters()) if name not in trained), 100))
    if warning := adapter.experts_warning:
        log.warning("%s", warning)
    if spec.adapter_type == "mora" and "alpha" in spec.adapter.changed():
        log.warning("adapter.alpha changes nothing: MoRA has no scale")
    if spec.relora and spec.relora.every >= total_steps:
        log.warning("relora.every is %d and the run has %d steps, so nothing is merged", spec.relora.every, total_steps)
    if (
        (relora := spec.relora)
        and relora.warmup_steps
        and (relora.schedule, relora.reset_optimizer) == ("rewarm", "none")
    ):
        log.warning("relora.warmupSteps changes nothing: rewarm warms only an optimizer that is reset")
    if spec.model.from_scratch and not model.get_input_embeddings().weight.requires_grad:
        log.warning("The embeddings stay random. A model from scratch usually needs adapter.trainEmbeddings")
