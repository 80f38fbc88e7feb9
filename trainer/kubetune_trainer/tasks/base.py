"""What a task provides."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from kubetune_api.spec.data import Columns
from kubetune_trainer.data.files import Located
from kubetune_trainer.data.rows import Row, Rows
from kubetune_trainer.model.decoder import Decoder


class Encoder(Protocol):
    max_length: int
    identity: list[object]
    """Everything but the rows that decides the tokens. It is the cache's key."""

    def encode(self, rows: Sequence[Located], columns: Columns) -> list[Row]: ...


class Objective(Protocol):
    def weight(self, rows: Rows) -> float:
        """What the summed loss of a whole step, or of a whole split, is divided by."""

    def loss(self, decoder: Decoder, rows: Sequence[Row]) -> Tensor:
        """The loss of a micro-batch: a sum, never a mean."""
