"""Streams training rows through a shuffle buffer, reading them as they are needed.

The buffer is filled, shuffled and emptied, again and again. So its content follows from where reading stood when it
was filled, and that is all that a checkpoint holds: a resume reads one buffer again, however long the run has been.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import count, islice
from typing import NamedTuple

from kubetune_api.base import Record
from kubetune_api.errors import InputError
from kubetune_api.spec.data import DataSpec
from kubetune_trainer.data.encoding.counts import Counts
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.encoding.packing import pack
from kubetune_trainer.data.examples import Example, log_unread, newly_unread
from kubetune_trainer.data.readers.sources import Cursor, PinnedSource
from kubetune_trainer.data.rows import Row
from kubetune_trainer.data.sampling.steps import permutation
from kubetune_trainer.runtime.heartbeat import tick

_ROWS_TO_FIND_AN_IMAGE = 10_000


class SourcePosition(NamedTuple):
    """How far one source has been read in this epoch."""

    copy: int = 0
    """A source is read as many times over as its ratio says."""
    cursor: Cursor = Cursor()
    used: int = 0
    """How much of the row at the cursor has been given: a number of its tokens."""
    rows: int = 0
    """Given, or passed over, in this copy."""
    tokens: int = 0
    """Given in this epoch."""


class StreamPosition(Record):
    epoch: int = 0
    buffers: int = 0
    """Emptied so far in this epoch."""
    bookmarks: list[SourcePosition]
    """As they stood before the buffer was filled."""
    taken: int = 0
    """From the buffer."""


@dataclass
class _Tally:
    """The rows of one source that this process has read. Each counts once, however often it is read."""

    counts: Counts = field(default_factory=Counts)
    next_row: int = 0
    logged: int = 0
    """How many had been read when the log last had the counts."""
    next_filtered: int = 0

    def count_filtered(self, row: int) -> None:
        if row >= self.next_filtered:
            self.counts.filtered += 1
            self.next_filtered = row + 1


class Stream:
    def __init__(self, sources: list[PinnedSource], encoder: Encoder, data: DataSpec, seed: int) -> None:
        self._sources, self._encoder, self._data, self._seed = sources, encoder, data, seed
        self.start = StreamPosition(bookmarks=[SourcePosition()] * len(sources))
        self._tallies = [_Tally() for _ in sources]

    def check(self) -> None:
        """Read the start of each source, so that a wrong one is not passed over, or found only hours into the run."""
        for source in self._sources:
            if not any(self._start_of(source)):
                raise source.no_rows()
        for column in dict.fromkeys(source.columns.image for source in self._sources if source.columns.image):
            starts = (self._start_of(source) for source in self._sources if source.columns.image == column)
            if not any(example.images for start in starts for example in start):
                raise InputError(
                    f"data.train: no row has an image in the column {column!r} (columns.image), "
                    f"among the first {_ROWS_TO_FIND_AN_IMAGE:,} of each source"
                )

    def shuffled(self, position: StreamPosition) -> Iterator[tuple[Row, StreamPosition]]:
        """Yield rows without end, each with the position from which the rest follow."""
        data, seed = self._data, self._seed
        while True:
            bookmarks = list(position.bookmarks)
            rows = self._mixed(position.epoch, bookmarks, interleaved=data.shuffle)
            while buffer := list(islice(rows, data.shuffle_buffer)):
                self.log_counts(growth=2)
                order = permutation(len(buffer), seed, "buffer", position.epoch, position.buffers)
                for taken in range(position.taken, len(buffer)):
                    yield (
                        buffer[order[taken] if data.shuffle else taken],
                        position.model_copy(update={"taken": taken + 1}),
                    )
                position = StreamPosition(epoch=position.epoch, buffers=position.buffers + 1, bookmarks=list(bookmarks))
                buffer.clear()
            self.log_counts()
            if not position.buffers:
                raise InputError(f"data.train: {self._encoder.empty_dataset_advice}")
            position = self.start.model_copy(update={"epoch": position.epoch + 1})

    def in_order(self) -> Iterator[Row]:
        """Yield the first epoch, in the order of the files."""
        return self._mixed(0, list(self.start.bookmarks), interleaved=False)

    def first_rows(self, count: int) -> Iterator[Row]:
        """Yield the first rows, from all the sources in turn."""
        return islice(self._mixed(0, list(self.start.bookmarks), interleaved=True), count)

    def log_counts(self, growth: int = 1) -> None:
        """Log what was cut and dropped of each source, if over `growth` times as many rows are read as at the last."""
        for source, tally in zip(self._sources, self._tallies, strict=True):
            if tally.counts.read > growth * tally.logged:
                tally.logged = tally.counts.read
                tally.counts.log_losses(f"{source.name}, as streamed so far", self._encoder)

    def _start_of(self, source: PinnedSource) -> Iterator[Example]:
        for _, example in islice(self._encoder.reader.examples(source), _ROWS_TO_FIND_AN_IMAGE):
            tick()
            yield example

    def _mixed(self, epoch: int, bookmarks: list[SourcePosition], interleaved: bool) -> Iterator[Row]:
        """Yield the rest of an epoch, and advance `bookmarks` in place."""
        readers = {index: self._read(epoch, index, bookmark) for index, bookmark in enumerate(bookmarks)}
        amounts = self._amounts() if interleaved and len(readers) > 1 else None
        while readers:
            # The source that is furthest behind, so that all of them end at about the same time.
            index = min(readers, key=lambda index: bookmarks[index].tokens / amounts[index] if amounts else index)
            if given := next(readers[index], None):
                row, bookmarks[index] = given
                yield row
            else:
                del readers[index]

    def _amounts(self) -> list[float]:
        sizes = [source.size for source in self._sources]
        unknown = max(size or 1 for size in sizes)
        return [(size or unknown) * source.source.ratio for size, source in zip(sizes, self._sources, strict=True)]

    def _read(self, epoch: int, index: int, mark: SourcePosition) -> Iterator[tuple[Row, SourcePosition]]:
        ratio = Decimal(str(self._sources[index].source.ratio))
        while (share := min(Decimal(1), ratio - mark.copy)) > 0:
            for number, (cursor, used, row) in zip(count(mark.rows), self._rows(epoch, index, mark)):
                if int((number + 1) * share) > int(number * share):  # Of a last, partial copy: evenly spaced rows.
                    mark = SourcePosition(mark.copy, cursor, used, number + 1, mark.tokens + row.length)
                    yield row, mark
            mark = SourcePosition(mark.copy + 1, tokens=mark.tokens)

    def _rows(self, epoch: int, index: int, mark: SourcePosition) -> Iterator[tuple[Cursor, int, Row]]:
        encoder, instructions, source = self._encoder, self._encoder.instructions, self._sources[index]
        tally = self._tallies[index]

        def instructed() -> Iterator[tuple[tuple[Cursor, Example], Example]]:
            for cursor, example in encoder.reader.examples(
                source, mark.cursor, encoder.keeps_origins, tally.count_filtered
            ):
                instruction = instructions.drawn(epoch, index, mark.copy, cursor.row)
                yield (cursor, example), instructions.applied(example, instruction)

        def counted() -> Iterator[tuple[Cursor, Row | None]]:
            for (cursor, example), row in encoder.encode_all(instructed()):
                if cursor.row >= tally.next_row:
                    log_unread(source, newly_unread(example, tally.counts.unread))
                    tally.counts.add(example, row)
                    tally.next_row = cursor.row + 1
                yield cursor, row

        encoded = counted()
        if encoder.makes_blocks:
            return pack(encoded, encoder.max_length, mark.used)
        return ((cursor, row.length, row) for cursor, row in islice(encoded, bool(mark.used), None) if row)
