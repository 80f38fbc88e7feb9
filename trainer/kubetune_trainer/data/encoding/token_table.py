"""Stores tokenised rows in Arrow files, which are memory-mapped rather than read."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from kubetune_trainer.data.images import Image
from kubetune_trainer.data.rows import Integers, Row, Rows, sequences_of
from kubetune_trainer.runtime.heartbeat import tick

_BATCH_TOKENS = 2**18
_IMAGE = {"name": pa.string(), "content": pa.large_binary(), "digest": pa.string()}
_SEQUENCE = {"length": pa.int32(), "prompt_length": pa.int32(), "images": pa.int32(), "rejected": pa.bool_()}
_SCHEMA = pa.schema(
    {
        "number": pa.int64(),  # Of the row in its source, or of the row in which a block ends.
        "length": pa.int32(),
        "supervised": pa.int32(),
        "group": pa.string(),
        "untokenised": pa.large_string(),
        "serialized_origin": pa.large_string(),
        "images": pa.list_(pa.struct(_IMAGE | {"width": pa.int32(), "height": pa.int32()})),
        "sequences": pa.list_(pa.struct(_SEQUENCE)),  # Their tokens follow each other. Each has the first few images.
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
    }
)
COLUMNS: list[str] = _SCHEMA.names
_TEXTS = ("group", "untokenised", "serialized_origin")


def write_table(file: IO[bytes], rows: Iterable[tuple[int, Row]]) -> None:
    with pa.ipc.new_file(file, _SCHEMA) as writer:
        batch, size = [], 0
        for number, row in rows:
            batch.append({"number": number} | _stored(row))
            size += row.length + len(row.serialized_origin) // 8 + sum(len(image.content) for image in row.images) // 64
            if size >= _BATCH_TOKENS:
                writer.write_batch(pa.RecordBatch.from_pylist(batch, _SCHEMA))
                batch, size = [], 0
        writer.write_batch(pa.RecordBatch.from_pylist(batch, _SCHEMA))


def _stored(row: Row) -> dict[str, Any]:
    sequences = sequences_of(row.sides)
    return {
        **{name: getattr(row, name) for name in ("length", "supervised", *_TEXTS)},
        "images": [asdict(image) for image in max((sequence.images for sequence in sequences), key=len)],
        "sequences": [
            (len(sequence.input_ids), sequence.prompt_length, len(sequence.images), side is not row)
            for side in row.sides
            for sequence in side.sequences
        ],
        "input_ids": np.concatenate([sequence.input_ids for sequence in sequences], dtype=np.int32),
        "labels": np.concatenate([sequence.labels for sequence in sequences], dtype=np.int32),
    }


class TokenTable:
    """The rows of several files, one after another."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        files = [pa.ipc.open_file(pa.memory_map(str(path))) for path in paths]
        self._batches = [file.get_batch(index) for file in files for index in range(file.num_record_batches)]
        self._starts = list(accumulate(map(len, self._batches), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Row:
        at = bisect_right(self._starts, position) - 1
        cells = {name: self._batches[at][name][position - self._starts[at]] for name in _SCHEMA.names}
        ids, labels = (cells.pop(name).values.to_numpy().astype(np.int64) for name in ("input_ids", "labels"))
        values = {name: cell.as_py() for name, cell in cells.items()}
        images, start = tuple(Image(**image) for image in values["images"]), 0
        sides: dict[bool, list[Row]] = {}
        for sequence in values["sequences"]:
            part = slice(start, start := start + sequence["length"])
            row = Row(ids[part], labels[part], 0, sequence["prompt_length"], images=images[: sequence["images"]])
            sides.setdefault(sequence["rejected"], []).append(row)
        chosen, *others = (replace(last, earlier=tuple(earlier)) for *earlier, last in sides.values())
        rejected = others[0] if others else None
        return replace(chosen, rejected=rejected, **{name: values[name] for name in _TEXTS})

    def rows(self) -> Rows:
        table = pa.Table.from_batches(self._batches, _SCHEMA)
        lengths, supervised = (table[name].to_numpy().astype(np.int64) for name in ("length", "supervised"))
        groups = table["group"].dictionary_encode().combine_chunks()
        names = np.array(groups.dictionary.to_pylist(), dtype=object)
        return Rows(self, np.arange(len(self)), lengths, supervised, names[groups.indices.to_numpy()])

    def numbers(self, positions: Integers) -> list[int]:
        """Return where some rows stand in their source."""
        return list(pa.Table.from_batches(self._batches, _SCHEMA)["number"].take(positions).to_pylist())

    def token_ids(self, column: str) -> set[int]:
        """Return the distinct values of `input_ids` or `labels`."""
        return {token for batch in self._batches for token in batch[column].flatten().unique().to_pylist()}

    def input_hashes(self) -> Integers:
        """Hash each row's tokens and images. Only hashes that one process made can be compared."""

        def hashes() -> Iterator[int]:
            for batch in self._batches:
                ids, images = batch["input_ids"], batch["images"]
                tokens, digests = ids.values.to_numpy(), images.values.field("digest").to_pylist()
                spans = (pairwise(column.offsets.to_pylist()) for column in (ids, images))
                for (start, end), (first, last) in zip(*spans, strict=True):
                    yield hash((tokens[start:end].tobytes(), *digests[first:last]))
                tick()

        return np.fromiter(hashes(), np.int64, len(self))

    def image_files(self) -> dict[str, str]:
        """Return the digest of each image that is not embedded."""
        files: dict[str, str] = {}
        for images in (batch["images"].flatten() for batch in self._batches):
            files.update(zip(images.field("name").to_pylist(), images.field("digest").to_pylist(), strict=True))
        files.pop("", None)
        return files
