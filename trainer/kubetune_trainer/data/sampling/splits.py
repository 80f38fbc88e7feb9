"""The training, validation and test rows of a job."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_api.spec import Spec
from kubetune_api.spec.data import SPLITS, Source
from kubetune_trainer.data.encoding.cache import tokenised
from kubetune_trainer.data.encoding.counts import Counts
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.encoding.token_table import TokenTable
from kubetune_trainer.data.examples import log_unread
from kubetune_trainer.data.readers.sources import PinnedSource
from kubetune_trainer.data.rows import IGNORE_INDEX, Rows, sequences_of
from kubetune_trainer.data.sampling.steps import permutation
from kubetune_trainer.data.sampling.stream import Stream
from kubetune_trainer.runtime.seeding import derive_seed

log = logging.getLogger(__name__)

_TOKENS = ("input_ids", "labels")
_STREAMED_SAMPLE = 1000
_MOST_UNEVEN = 2


@dataclass(frozen=True)
class Splits:
    train: Rows | Stream
    validation: Rows | None
    test: Rows | None
    groups: set[str]
    """Those of all the rows in the training sources, held out or not, unless they are streamed."""
    image_files: dict[str, str]
    """The digest of each, unless it is streamed."""
    tables: list[TokenTable]
    """Those of the training sources, unless they are streamed."""
    is_blocks: bool
    """Whether the rows are blocks of documents that were concatenated."""
    as_trained: dict[str, Rows]
    """The splits that were drawn from the training sources, with the tokens that they would have had in training."""

    def token_ids(self) -> tuple[set[int], set[int]]:
        """Return the tokens that training reads, and those that it predicts. A stream's first rows stand for all."""
        if isinstance(self.train, Rows):
            read, written = ({i for table in self.tables for i in table.token_ids(column)} for column in _TOKENS)
        else:
            first = sequences_of(side for row in self.train.first_rows(_STREAMED_SAMPLE) for side in row.sides)
            read, written = ({i for row in first for i in getattr(row, column).tolist()} for column in _TOKENS)
        return read, written - {IGNORE_INDEX}

    def count_groups(self) -> Counter[str]:
        """Count the rows of each group in an epoch. It reads a stream through."""
        groups = self.train.groups if isinstance(self.train, Rows) else (row.group for row in self.train.in_order())
        return Counter(dict.fromkeys(self.groups, 0) | Counter(groups))


def sources_of(manifest: Manifest, inputs: Inputs, split: str) -> list[PinnedSource]:
    streamed = manifest.spec.data.streaming and split == "train"
    return [PinnedSource(source, manifest, inputs, streamed) for source in getattr(manifest.spec.data, split)]


def load_splits(manifest: Manifest, inputs: Inputs, encoder: Encoder) -> Splits:
    """Tokenise each source or find it in the cache, hold out the validation and test rows, and mix the rest."""
    data, seed = manifest.spec.data, manifest.spec.training.seed
    sources = {split: sources_of(manifest, inputs, split) for split in SPLITS}
    cached = [split for split in SPLITS if not (data.streaming and split == "train")]
    tables = {split: _load(sources[split], encoder, split) for split in cached}
    train, validation, test = (_joined(tables.get(split, [])) for split in SPLITS)
    groups = set(train.groups) if train else set()
    if train and data.validation_fraction:
        train, validation = _hold_out(train, "validation", data.validation_fraction, seed, encoder.makes_blocks)
    if validation and data.test_fraction:
        validation, test = _hold_out(validation, "test", data.test_fraction, seed, encoder.makes_blocks)
    drawn = {"validation": validation, "test": None if data.test else test} if data.validation_fraction else {}
    as_trained = {split: rows for split, rows in drawn.items() if rows}
    again = {
        split: _as_held_out(rows, sources["train"], tables["train"], encoder) for split, rows in as_trained.items()
    }
    validation, test = again.get("validation", validation), again.get("test", test)
    images = {
        name: digest for some in tables.values() for table in some for name, digest in table.image_files().items()
    }
    mix = _mixed(train, tables["train"], data.train, seed) if train else Stream(sources["train"], encoder, data, seed)
    return Splits(mix, validation, test, groups, images, tables.get("train", []), encoder.makes_blocks, as_trained)


def load_held_out(manifest: Manifest, inputs: Inputs, encoder: Encoder, split: str) -> Rows:
    """Return the validation or the test rows of `load_splits`, and read only the sources that those come from."""
    data, seed = manifest.spec.data, manifest.spec.training.seed
    name = "test" if split == "test" and data.test else "train" if data.validation_fraction else "validation"
    sources = sources_of(manifest, inputs, name)
    rows = _joined(tables := _load(sources, encoder, name))
    assert rows
    if name == "train":
        _, rows = _hold_out(rows, "validation", data.validation_fraction, seed, encoder.makes_blocks)
    if data.test_fraction:
        rows = _hold_out(rows, "test", data.test_fraction, seed, encoder.makes_blocks)[split == "test"]
    return _as_held_out(rows, sources, tables, encoder) if name == "train" else rows


def _load(sources: list[PinnedSource], encoder: Encoder, split: str) -> list[TokenTable]:
    tables, with_images, all_excluded = [], Counter[str | None](), True
    desirable = undesirable = 0.0
    for source in sources:
        table, counts = tokenised(source, encoder, training=split == "train")
        _log_counts(source, table, counts, encoder)
        tables.append(table)
        with_images[source.columns.image] += counts.with_images
        all_excluded &= counts.excluded == counts.read
        desirable += counts.desirable * source.source.ratio
        undesirable += counts.undesirable * source.source.ratio
    if split == "train" and (desirable or undesirable):
        _warn_of_uneven_labels(sources[0].manifest.spec, desirable, undesirable)
    if split == "train" and (unused := [column for column, rows in with_images.items() if column and not rows]):
        raise InputError(f"data.train: no row has an image in the column {unused[0]!r} (columns.image)")
    if tables and not any(map(len, tables)):
        reason = "every row is marked not to be trained" if all_excluded else encoder.empty_dataset_advice
        raise InputError(f"data.{split}: {reason}")
    return tables


def _log_counts(source: PinnedSource, table: TokenTable, counts: Counts, encoder: Encoder) -> None:
    log_unread(source, counts.unread)
    counts.log_losses(source.name, encoder)
    if counts.desirable or counts.undesirable:
        log.info("%s: %d desirable and %d undesirable rows", source.name, counts.desirable, counts.undesirable)
    if encoder.preprocessor.vision:
        level = logging.INFO if counts.with_images else logging.WARNING
        log.log(level, "%s: %d of %d rows have images", source.name, counts.with_images, counts.read)
    if encoder.makes_blocks and not len(table):
        log.warning("%s has too few tokens for one block, and is left out", source.name)


def _warn_of_uneven_labels(spec: Spec, desirable: float, undesirable: float) -> None:
    rows = {"desirable": desirable, "undesirable": undesirable}
    weights = {"desirable": spec.training.desirable_weight, "undesirable": spec.training.undesirable_weight}
    light, heavy = sorted(rows, key=lambda kind: rows[kind] * weights[kind])
    if not rows[light]:
        log.warning("data.train: every row is %s, so kto has no replies to tell them from. Add %s ones", heavy, light)
    elif (even := rows[heavy] * weights[heavy] / rows[light]) > _MOST_UNEVEN * weights[light]:
        log.warning("data.train: the %s rows outweigh the rest. training.%sWeight: %.3g evens that", heavy, light, even)


def _joined(tables: list[TokenTable]) -> Rows | None:
    return TokenTable([path for table in tables for path in table.paths]).rows() if tables else None


def _hold_out(rows: Rows, split: str, fraction: float, seed: int, is_blocks: bool) -> tuple[Rows, Rows]:
    """Split rows into the rest and the held-out. Packed blocks are held out in one run, as a document spans several."""
    count = max(1, round(fraction * len(rows)))
    if count >= len(rows):
        use = "train" if split == "validation" else "validate"
        raise InputError(f"data.{split}Fraction leaves none of the {len(rows)} rows to {use} on")
    if is_blocks:
        order = np.roll(np.arange(len(rows)), -(derive_seed(seed, split) % (len(rows) - count + 1)))
    else:
        order = permutation(len(rows), seed, split)
    return rows.select(np.sort(order[count:])), rows.select(np.sort(order[:count]))


def _as_held_out(rows: Rows, sources: list[PinnedSource], tables: list[TokenTable], encoder: Encoder) -> Rows:
    """Encode rows of the training sources again, alone: with their origins, and with the first instruction."""
    if encoder.makes_blocks:
        return rows
    again, start = [], 0
    for source, table in zip(sources, tables, strict=True):
        own = rows.positions[(start <= rows.positions) & (rows.positions < start + len(table))] - start
        if len(own):
            again.append(tokenised(replace(source, only=frozenset(table.numbers(own))), encoder, training=False)[0])
        start += len(table)
    return _joined(again) or rows


def _mixed(rows: Rows, tables: list[TokenTable], sources: list[Source], seed: int) -> Rows:
    """Mix the sources. Each enters `ratio` times over: whole copies, and then a sample."""
    if all(source.ratio == 1 for source in sources):
        return rows
    ends = np.searchsorted(rows.positions, np.cumsum([len(table) for table in tables]))
    mix = []
    for index, (source, own) in enumerate(zip(sources, np.split(np.arange(len(rows)), ends), strict=False)):
        copies, part = divmod(Decimal(str(source.ratio)), 1)
        sample = permutation(len(own), seed, "ratio", index)[: int(part * len(own))]
        if len(own) and not (copies or len(sample)):
            raise InputError(f"data.train[{index}].ratio: {source.ratio} of {len(own)} rows is no row")
        mix += [*[own] * int(copies), own[np.sort(sample)]]
    return rows.select(np.concatenate(mix))
