"""Finds held-out data that is also trained on, which would make every evaluation look better than it is."""

import logging
from collections.abc import Hashable, Iterator

import numpy as np

from kubetune_api.errors import InputError
from kubetune_api.inputs import all_sources
from kubetune_api.manifest import Manifest
from kubetune_api.spec import Spec
from kubetune_api.spec.data import Source
from kubetune_trainer.data.encoding.token_table import TokenTable
from kubetune_trainer.data.rows import Integers, Rows
from kubetune_trainer.data.sampling.splits import Splits
from kubetune_trainer.inputs.locations import LocalPath, matches

log = logging.getLogger(__name__)


def refuse_shared_files(manifest: Manifest) -> None:
    """Refuse a file, a sheet or a split of a Hub dataset that is among both the training and the held-out sources."""
    if not (manifest.spec.data.validation or manifest.spec.data.test):
        return
    trained: dict[Hashable, dict[str | None, str]] = {}
    for field, source in all_sources(manifest.spec):  # The training sources come first.
        for identity, name in _contents(manifest, source):
            if field.startswith("data.train"):
                trained.setdefault(identity, {}).setdefault(source.sheet, field)
                continue
            for sheet, other in trained.get(identity, {}).items():
                if sheet == source.sheet or None in (sheet, source.sheet):
                    raise InputError(
                        f"{field}: {name} is also in {other}, so its rows are not held out. "
                        "Take it out of one of them, or hold out a share of it with data.validationFraction"
                    )


def log_repeated_rows(spec: Spec, splits: Splits) -> None:
    """Say how many held-out rows have the tokens and the images of a training row. A stream is not read for this."""
    held_out = {split: rows for split in ("validation", "test") if (rows := getattr(splits, split))}
    if not (held_out and isinstance(splits.train, Rows)):
        return
    trained = _hashes(splits.train)
    for split, rows in held_out.items():
        repeated = np.count_nonzero(np.isin(_hashes(splits.as_trained.get(split, rows)), trained))
        # Blocks of the same text seldom begin at the same token, so that finding none proves nothing.
        if repeated or (spec.data.validation_fraction and not splits.is_blocks):
            level = logging.WARNING if repeated else logging.INFO
            log.log(level, "%d of %d %s rows also occur in training", repeated, len(rows), split)


def _contents(manifest: Manifest, source: Source) -> Iterator[tuple[Hashable, str]]:
    """Yield what identifies each thing that a source reads, however its path is spelled, with its name."""
    if source.dataset:
        identity = (source.dataset, source.subset, source.split, source.revision)
        yield identity, f"the split {source.split!r} of {source.dataset}"
    for file in (file for path in source.paths for file in matches(manifest, path)):
        yield file.path.resolve() if isinstance(file, LocalPath) else file.name.rstrip("/"), file.name


def _hashes(rows: Rows) -> Integers:
    assert isinstance(rows.storage, TokenTable)
    return rows.storage.input_hashes()[rows.positions]
