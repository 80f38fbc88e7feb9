"""The training and validation rows of a job."""

import logging
from dataclasses import dataclass

import numpy as np

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_trainer.data.cache import tokenised
from kubetune_trainer.data.rows import Rows
from kubetune_trainer.data.sources import PinnedSource
from kubetune_trainer.data.steps import permutation
from kubetune_trainer.inputs import sources
from kubetune_trainer.tasks import Encoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    train: Rows
    validation: Rows | None


def load_splits(manifest: Manifest, inputs: Inputs, encoder: Encoder) -> Splits:
    data = manifest.spec.data
    train = _load(manifest, inputs, encoder, "train")
    if not data.validation_fraction:
        return Splits(train, _load(manifest, inputs, encoder, "validation") if data.validation else None)
    held_out = max(1, round(data.validation_fraction * len(train)))
    if held_out >= len(train):
        raise InputError(f"data.validationFraction leaves none of the {len(train)} rows to train on")
    order = permutation(len(train), manifest.spec.training.seed, "validation")
    return Splits(train.select(np.sort(order[held_out:])), train.select(np.sort(order[:held_out])))


def _load(manifest: Manifest, inputs: Inputs, encoder: Encoder, split: str) -> Rows:
    tables = []
    for _, source in sources(manifest, split):
        pinned = PinnedSource(source, manifest, inputs)
        table, counts = tokenised(pinned, source.columns or manifest.spec.data.columns, encoder)
        tables.append(table)
        if bare := np.count_nonzero(table.data["supervised"].to_numpy() == 1):
            log.warning("%s: %d rows train only one token. An empty completion teaches silence", pinned.name, bare)
        if counts.cut or counts.dropped:
            log.warning(
                "%s: of %d rows, %d were cut at data.maxLength (%d tokens) and %d dropped with nothing left to train",
                *(pinned.name, counts.read, counts.cut, encoder.max_length, counts.dropped),
            )
    if not any(len(table) for table in tables):
        raise InputError(
            f"data.{split}: no row has anything to train in its first {encoder.max_length} tokens. Raise data.maxLength"
        )
    return Rows.of(tables)
