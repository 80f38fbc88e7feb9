"""The protocol of a template."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from kubetune_trainer.data.formats.conversation import Conversation

ADVICE = "Set data.template: chatml, or give another template in data.chatTemplate"


@dataclass(frozen=True)
class Turn:
    """One trained reply."""

    at: int
    """Its place among the messages."""
    prompt: str
    """What serving writes for the conversation so far."""
    reply: str
    """All that the model must then write, through the token on which it stops."""
    after: str = ""
    """Of the last reply: what the template writes for the rest of the conversation."""


class Template(Protocol):
    name: str
    details_heading: str
    """What stands between an instruction and its input."""
    first_ids: list[int]
    """Tokens that go before the text of every row."""
    stop_tokens: list[str]
    """The tokens that end a reply, the usual one first."""
    inner_tokens: set[str]
    """The tokens that the template writes inside a reply, at which generation must go on."""
    ignores_tools: bool
    """Whether a server's prompt is the same with any list of tools. A row may then list only those that it calls."""
    jinja: str
    """A chat template that gives the prompts of training, for the export."""

    def turns(self, conversation: Conversation) -> Iterator[Turn]: ...

    def ignores_key(self, key: str) -> bool:
        """Whether a message is written the same with this key and without it."""


def without_stop(content: str, stop_tokens: list[str]) -> str:
    """Strip a stop token from the end of a reply, which would otherwise end twice."""
    for token in reversed(stop_tokens):
        if content.rstrip().endswith(token):
            content = content.rstrip().removesuffix(token)
    return content


def stop_ids(tokenizer: Any, template: Template) -> list[int]:
    """Return the ids of the tokens at which generation stops. An encoder such as BERT has none."""
    return [tokenizer.convert_tokens_to_ids(token) for token in (*template.stop_tokens, tokenizer.eos_token) if token]
