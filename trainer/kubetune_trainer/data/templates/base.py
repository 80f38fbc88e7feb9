"""What a template is."""

from dataclasses import dataclass, field
from typing import Protocol

from kubetune_trainer.data.conversation import Conversation


@dataclass(frozen=True)
class Piece:
    """Text that is tokenised in one go. A token is trained if it overlaps one of the spans of characters."""

    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)
    images: list[tuple[int, int]] = field(default_factory=list)
    """The spans that stand for images."""


class Template(Protocol):
    name: str
    details_heading: str
    """What stands between an instruction and its input."""
    first_ids: list[int]
    """Tokens that go before the text of every row."""
    stop_token: str
    """The token that ends a reply."""
    jinja: str
    """A chat template that gives the prompts of training, for the export."""

    def lay_out(self, conversation: Conversation) -> list[Piece]: ...
