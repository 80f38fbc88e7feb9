"""Tokenises a source once. The result is an Arrow file beside the `datasets` cache, named by all that went into it."""

import hashlib
import io
import json
import logging
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from kubetune_trainer.data.encoding.counts import Counts
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.encoding.instructions import serialize_example
from kubetune_trainer.data.encoding.packing import pack
from kubetune_trainer.data.encoding.token_table import COLUMNS, TokenTable, write_table
from kubetune_trainer.data.examples import Example
from kubetune_trainer.data.readers.sources import PinnedSource
from kubetune_trainer.data.rows import TOKENS_VERSION, Row
from kubetune_trainer.inputs.image_files import current_digest
from kubetune_trainer.runtime.heartbeat import tick
from kubetune_trainer.storage.atomic import atomic_write
from kubetune_trainer.storage.volume import dataset_cache

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 3600


def tokenised(source: PinnedSource, encoder: Encoder, training: bool) -> tuple[TokenTable, Counts]:
    draws = training and encoder.instructions.vary
    origins = encoder.keeps_origins or not (training or encoder.makes_blocks)
    identity = json.dumps([TOKENS_VERSION, COLUMNS, source.identity, encoder.identity, draws, origins])
    path = dataset_cache() / "kubetune" / f"{hashlib.sha256(identity.encode()).hexdigest()}.arrow"
    level = logging.INFO if source.only is None else logging.DEBUG
    if (counts := _read_counts(path)) and _images_are_unchanged(TokenTable([path]), source):
        log.log(level, "%s: using cached tokens", source.name)
        return TokenTable([path]), counts
    log.log(level, "%s: tokenising", source.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    with TemporaryFile(dir=path.parent) as tokens:  # It has no name, so a kill leaves nothing of it.
        rows = _encoded(source, encoder, draws, origins, counts := Counts())
        cut = ((number, block) for number, _, block in pack(rows, encoder.max_length))
        write_table(tokens, cut if encoder.makes_blocks else rows)
        _commit(tokens, path)
    _commit(io.BytesIO(json.dumps([_checksum(path), asdict(counts)]).encode()), path.with_suffix(".json"))
    return TokenTable([path]), counts


def _read_counts(path: Path) -> Counts | None:
    """Read a cache entry's counts. Returns None if it is missing or fails its checksum."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        checksum, counts = json.loads(path.with_suffix(".json").read_bytes())
        if checksum == _checksum(path):
            return Counts(**counts)
    return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _encoded(
    source: PinnedSource, encoder: Encoder, draws: bool, origins: bool, counts: Counts
) -> Iterator[tuple[int, Row]]:
    """Encode and number a source's rows. One that will draw its instruction is kept if it has room for the longest."""
    instruction = encoder.instructions.longest if draws else encoder.instructions.first

    def count_filtered(_: int) -> None:
        counts.filtered += 1

    def instructed() -> Iterator[tuple[tuple[int, Example], Example]]:
        for cursor, example in encoder.reader.examples(source, keep_rows=origins, on_filtered=count_filtered):
            yield (cursor.row, example), encoder.instructions.applied(example, instruction)

    for (number, example), row in encoder.encode_all(instructed()):
        counts.add(example, row)
        if row:
            yield number, replace(row, untokenised=serialize_example(example)) if draws else row
    if not counts.read:
        raise source.no_rows()


def _images_are_unchanged(table: TokenTable, source: PinnedSource) -> bool:
    """Check the image files, which are not in the cache key: only reading the source tells which they are."""
    for name, digest in table.image_files().items():
        tick()
        if current_digest(source.manifest, name) != digest:
            return False
    return True


def _commit(content: IO[bytes], final: Path) -> None:
    content.seek(0)
    with (
        atomic_write(final.with_suffix(f".{uuid.uuid4().hex}.partial"), final) as tmp_path,
        tmp_path.open("wb") as file,
    ):
        shutil.copyfileobj(content, file)


def _remove_abandoned(folder: Path) -> None:
    """Remove the temporary files of killed processes, once old: others may be writing to this folder."""
    for tmp_path in folder.glob("*.partial"):
        with suppress(OSError):
            if time.time() - tmp_path.stat().st_mtime > _ABANDONED_SECONDS:
                tmp_path.unlink()
