"""Tokenised rows in Arrow files, which are mapped into memory rather than read."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kubetune_trainer.data.images import Image
from kubetune_trainer.data.rows import Row, Rows

_BATCH_TOKENS = 2**18
_IMAGE = {"name": pa.string(), "content": pa.large_binary(), "digest": pa.string()}
_SCHEMA = pa.schema(
    {
        "length": pa.int32(),
        "supervised": pa.int32(),
        "prompt_length": pa.int32(),
        "chosen_length": pa.int32(),  # What follows that many tokens is the rejected side.
        "group": pa.string(),
        "untokenised": pa.large_string(),
        "images": pa.list_(pa.struct(_IMAGE | {"width": pa.int32(), "height": pa.int32()})),
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
    }
)


def write_table(path: Path, rows: Iterable[Row]) -> None:
    with pa.ipc.new_file(str(path), _SCHEMA) as writer:
        batch, size = [], 0
        for row in rows:
            batch.append(_stored(row))
            size += row.length + sum(len(image.content) for image in row.images) // 64
            if size >= _BATCH_TOKENS:
                writer.write_batch(pa.RecordBatch.from_pylist(batch, _SCHEMA))
                batch, size = [], 0
        writer.write_batch(pa.RecordBatch.from_pylist(batch, _SCHEMA))


def _stored(row: Row) -> dict[str, Any]:
    return {
        **{name: getattr(row, name) for name in ("length", "supervised", "prompt_length", "group", "untokenised")},
        "chosen_length": len(row.input_ids),
        "images": [asdict(image) for image in row.images],
        "input_ids": np.concatenate([side.input_ids for side in row.sides], dtype=np.int32),
        "labels": np.concatenate([side.labels for side in row.sides], dtype=np.int32),
    }


class Table:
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
        images, end = tuple(Image(**image) for image in values["images"]), values["chosen_length"]
        row = Row(ids[:end], labels[:end], 0, values["prompt_length"], values["group"], images)
        rejected = Row(ids[end:], labels[end:], images=images) if end < len(ids) else None
        return replace(row, rejected=rejected, untokenised=values["untokenised"])

    def rows(self) -> Rows:
        table = pa.Table.from_batches(self._batches, _SCHEMA)
        lengths, supervised = (table[name].to_numpy().astype(np.int64) for name in ("length", "supervised"))
        groups = table["group"].dictionary_encode().combine_chunks()
        names = np.array(groups.dictionary.to_pylist(), dtype=object)
        return Rows(self, np.arange(len(self)), lengths, supervised, names[groups.indices.to_numpy()])

    def image_files(self) -> dict[str, str]:
        """The digest of each image that is not embedded."""
        files: dict[str, str] = {}
        for images in (batch["images"].flatten() for batch in self._batches):
            files.update(zip(images.field("name").to_pylist(), images.field("digest").to_pylist(), strict=True))
        files.pop("", None)
        return files
