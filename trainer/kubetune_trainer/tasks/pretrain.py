"""Pretraining: the supervised loss, on every token of documents that are joined and cut into blocks."""

from kubetune_trainer.data.columns import Finder
from kubetune_trainer.data.encoder import Encoder
from kubetune_trainer.data.examples import Content, Example, Tokens
from kubetune_trainer.data.rows import Row
from kubetune_trainer.data.templates.base import Piece
from kubetune_trainer.model.base import Base


class DocumentEncoder(Encoder):
    """A prompt and its completion are one document, laid out by the template. Token ids are taken as they are."""

    joins_rows = True

    def __init__(self, base: Base, find: Finder) -> None:
        super().__init__(base, find)
        self.trains_prompts = True

    @property
    def why_nothing_is_left(self) -> str:
        return f"no source has enough tokens for one block of {self.max_length}. Lower data.maxLength"

    def limited(self, row: Row) -> Row | None:
        return row

    def _lay_out(self, content: Content, example: Example) -> list[Piece]:
        pieces, end = super()._lay_out(content, example), self.base.tokenizer.eos_token
        return [*pieces, Piece(end)] if pieces and not pieces[-1].text.rstrip().endswith(end) else pieces

    def _given(self, tokens: Tokens) -> Row | None:
        return Row(self.checked(tokens.input_ids), self.checked(tokens.labels))
