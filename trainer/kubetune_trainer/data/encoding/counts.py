"""Counts the rows of a source that were truncated, dropped or excluded, for the log."""

import logging
from dataclasses import dataclass, field

from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.examples import Example, newly_unread
from kubetune_trainer.data.formats.columns import DESIRABLE, UNDESIRABLE
from kubetune_trainer.data.rows import Row

log = logging.getLogger(__name__)


@dataclass
class Counts:
    read: int = 0
    cut: int = 0
    """Rows that were longer than the limit, and still have something to train."""
    dropped: int = 0
    """Rows that are empty, or that the limit left with nothing to train."""
    excluded: int = 0
    """Rows that are marked not to be trained."""
    filtered: int = 0
    """Rows that data.transform dropped. They do not count as read."""
    one_token: int = 0
    """Rows that train a single token, as one with an empty completion does."""
    with_images: int = 0
    desirable: int = 0
    undesirable: int = 0
    unread: list[str] = field(default_factory=list)
    """The columns that nothing reads."""

    def add(self, example: Example, row: Row | None) -> None:
        self.read += 1
        self.with_images += bool(example.images)
        self.unread += newly_unread(example, self.unread)
        if not example.contents:
            self.excluded += 1
        elif row is None:
            self.dropped += 1
        else:
            self.cut += row.cut
            self.one_token += row.supervised == 1
            self.desirable += row.group == DESIRABLE
            self.undesirable += row.group == UNDESIRABLE

    def log_losses(self, name: str, encoder: Encoder) -> None:
        """Say how many rows are not trained as they stand in the source, if any."""
        if self.filtered:
            log.info("%s: data.transform dropped %d of %d rows", name, self.filtered, self.filtered + self.read)
        if self.excluded:
            log.info("%s: %d of %d rows are marked not to be trained", name, self.excluded, self.read)
        if encoder.makes_blocks:
            return
        if self.one_token:
            log.warning("%s: %d rows train only one token. An empty completion teaches silence", name, self.one_token)
        if self.cut or self.dropped:
            log.warning("%s: %s", name, encoder.describe_losses(self.read, self.cut, self.dropped))
