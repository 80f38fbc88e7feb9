"""model.positions and model.ropeScaling.

Importing this teaches transformers' Auto classes the ALiBi and BiPE models. They then open such a folder with the code
here, never with the folder's own copy, and each folder that is saved gets a copy.
"""

from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from kubetune_trainer.model.positions.modeling_positioned_llama import (
    PositionedLlamaConfig,
    PositionedLlamaForCausalLM,
    PositionedLlamaForSequenceClassification,
    PositionedLlamaModel,
)


def segment_tables(model: Any) -> list[Tensor]:
    """BiPE's learned table, if the model has one."""
    bodies = (module for module in model.modules() if isinstance(module, PositionedLlamaModel))
    return [body.intra_segment.weight for body in bodies if body.config.has_segments]


def _register() -> None:
    AutoConfig.register(PositionedLlamaConfig.model_type, PositionedLlamaConfig)
    PositionedLlamaConfig.register_for_auto_class()
    for auto, model in (
        (AutoModelForCausalLM, PositionedLlamaForCausalLM),
        (AutoModelForSequenceClassification, PositionedLlamaForSequenceClassification),
    ):
        auto.register(PositionedLlamaConfig, model)
        model.register_for_auto_class(auto)


_register()
