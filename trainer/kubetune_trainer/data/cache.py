"""Tokenises a source once. The result is an Arrow file beside the `datasets` cache, named by all that went into it."""

import hashlib
import json
import logging
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
from datasets.arrow_writer import ArrowWriter

from kubetune_api.errors import InputError
from kubetune_api.spec.data import Columns
from kubetune_trainer.data.columns import find_columns
from kubetune_trainer.data.rows import UNTRAINED, Row
from kubetune_trainer.data.sources import PinnedSource
from kubetune_trainer.storage.staging import sync
from kubetune_trainer.tasks import Encoder

log = logging.getLogger(__name__)

_VERSION = 1  # Raise it whenever the same input would now give other tokens.
_BATCH_ROWS = 512
_TOKENS = datasets.List(datasets.Value("int32"))
_FEATURES = datasets.Features(
    input_ids=_TOKENS, labels=_TOKENS, length=datasets.Value("int32"), supervised=datasets.Value("int32")
)


@dataclass
class Counts:
    read: int = 0
    cut: int = 0
    """Rows that were longer than the limit, and still have something to train."""
    dropped: int = 0
    """Rows that the limit left with nothing to train."""


def tokenised(source: PinnedSource, columns: Columns, encoder: Encoder) -> tuple[datasets.Dataset, Counts]:
    identity = json.dumps([_VERSION, source.identity, columns.to_dict(), encoder.identity])
    table = Path(
        datasets.config.HF_DATASETS_CACHE, "kubetune", hashlib.sha256(identity.encode()).hexdigest() + ".arrow"
    )
    counts = table.with_suffix(".json")
    if table.exists() and counts.exists():
        log.info("%s: using cached tokens", source.name)
    else:
        log.info("%s: tokenising", source.name)
        table.parent.mkdir(parents=True, exist_ok=True)
        draft = table.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            counted = _write(draft, _encoded(source, columns, encoder), encoder.max_length)
            _commit(draft, table)
            draft.write_text(json.dumps(asdict(counted)))
            _commit(draft, counts)
        finally:
            draft.unlink(missing_ok=True)
    return datasets.Dataset.from_file(str(table)), Counts(**json.loads(counts.read_text()))


def _encoded(source: PinnedSource, columns: Columns, encoder: Encoder) -> Iterator[Row]:
    rows = source.rows(partial(find_columns, columns))
    if not (batch := list(islice(rows, _BATCH_ROWS))):
        raise InputError(f"{source.name} has no rows")
    while batch:
        yield from encoder.encode(batch, columns)
        batch = list(islice(rows, _BATCH_ROWS))


def _write(path: Path, rows: Iterator[Row], limit: int) -> Counts:
    counts = Counts()
    with ArrowWriter(features=_FEATURES, path=str(path)) as writer:
        for row in rows:
            input_ids, labels = row.input_ids[:limit], row.labels[:limit]
            supervised = int(np.count_nonzero(labels != UNTRAINED))
            counts.read += 1
            if supervised:
                counts.cut += len(row.input_ids) > limit
                writer.write(
                    {"input_ids": input_ids, "labels": labels, "length": len(labels), "supervised": supervised}
                )
            else:
                counts.dropped += 1
        writer.finalize()
    return counts


def _commit(draft: Path, final: Path) -> None:
    sync(draft)
    draft.replace(final)
