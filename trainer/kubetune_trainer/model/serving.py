"""What a server needs beside the weights: the prompts of training, and the token at which to stop."""

import copy
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from kubetune_trainer.model.base import Base


def write_model(folder: Path, model: Any, base: Base) -> None:
    _set_generation_config(model, base)
    model.save_pretrained(folder)
    write_tokenizer(folder, base)


def write_tokenizer(folder: Path, base: Base) -> None:
    tokenizer = copy.copy(base.tokenizer)
    if base.template.name != "chat":
        tokenizer.chat_template = base.template.jinja
    tokenizer.save_pretrained(folder)


def _set_generation_config(model: Any, base: Base) -> None:
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # Some published settings load, but cannot be saved again.
        model.generation_config = GenerationConfig.from_model_config(model.config)
    config, tokenizer = model.generation_config, base.tokenizer
    known = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    stops = [tokenizer.convert_tokens_to_ids(base.template.stop_token), tokenizer.eos_token_id, *known]
    config.eos_token_id = list(dict.fromkeys(stop for stop in stops if stop is not None))
    config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if tokenizer.bos_token_id is not None:
        config.bos_token_id = tokenizer.bos_token_id
    config._from_model_config = False  # or transformers would rebuild it from the model's config
