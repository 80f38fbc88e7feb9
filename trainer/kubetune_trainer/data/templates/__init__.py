"""A template lays a conversation out as text, and says which characters are the model's to write."""

from typing import Any

from kubetune_trainer.data.templates.base import Template
from kubetune_trainer.data.templates.chat import ChatTemplate
from kubetune_trainer.data.templates.text import AlpacaTemplate, PlainTemplate

__all__ = ["Template", "choose_template"]


def choose_template(name: str, tokenizer: Any, in_parts: bool) -> Template:
    """With `in_parts`, a chat template is given each message as a list of texts and images."""
    if name == "chat" or (name == "auto" and tokenizer.chat_template):
        return ChatTemplate(tokenizer, in_parts)
    return AlpacaTemplate(tokenizer) if name == "alpaca" else PlainTemplate(tokenizer)
