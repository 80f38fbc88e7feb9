"""A template lays a conversation out as text, and says which characters are the model's to write."""

from collections.abc import Callable
from typing import Any

from kubetune_trainer.data.templates.base import Template
from kubetune_trainer.data.templates.chat import ChatTemplate
from kubetune_trainer.data.templates.text import AlpacaTemplate, PlainTemplate

_TEMPLATES: dict[str, Callable[[Any], Template]] = {
    "chat": ChatTemplate,
    "plain": PlainTemplate,
    "alpaca": AlpacaTemplate,
}


def choose_template(name: str, tokenizer: Any) -> Template:
    if name == "auto":
        name = "chat" if tokenizer.chat_template else "plain"
    return _TEMPLATES[name](tokenizer)
