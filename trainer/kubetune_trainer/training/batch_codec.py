"""Encodes a streamed batch for the other ranks: tokens and images as arrays, and all else as JSON beside them."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from kubetune_trainer.data.images import Image
from kubetune_trainer.data.rows import Row
from kubetune_trainer.runtime.codecs import Codec, codec_for


class _Image(NamedTuple):
    name: str
    size: int
    digest: str
    width: int
    height: int


class _Sequence(NamedTuple):
    """A `Row` without its arrays. It follows those that it holds: its earlier sequences, then its rejected side."""

    tokens: int
    labels: int
    seed: int
    prompt_length: int
    group: str
    images: list[_Image]
    earlier: int
    has_rejected: bool
    cut: bool
    untokenised: str
    serialized_origin: str


_OUTLINE = codec_for(list[_Sequence])


def _encode(rows: list[Row]) -> bytes:
    flat = [sequence for row in rows for sequence in _flattened(row)]
    outline = [
        _Sequence(
            *(len(row.input_ids), len(row.labels), row.seed, row.prompt_length, row.group),
            [_Image(image.name, len(image.content), image.digest, image.width, image.height) for image in row.images],
            *(len(row.earlier), row.rejected is not None, row.cut, row.untokenised, row.serialized_origin),
        )
        for row in flat
    ]
    return safetensors.numpy.save(
        {
            "outline": np.frombuffer(_OUTLINE.encode(outline), np.uint8),
            "tokens": np.concatenate([ids for row in flat for ids in (row.input_ids, row.labels)], dtype=np.int32),
            "images": np.frombuffer(b"".join(image.content for row in flat for image in row.images), np.uint8),
        }
    )


def _decode(content: bytes) -> list[Row]:
    arrays = safetensors.numpy.load(content)
    outline = _OUTLINE.decode(arrays["outline"].tobytes())
    lengths = [length for row in outline for length in (row.tokens, row.labels)]
    tokens = iter(_split(arrays["tokens"].astype(np.int64), lengths))
    contents = iter(_split(arrays["images"], [image.size for row in outline for image in row.images]))
    rows: list[Row] = []
    for row in outline:
        rejected = rows.pop() if row.has_rejected else None
        earlier = tuple(reversed([rows.pop() for _ in range(row.earlier)]))
        images = tuple(Image(i.name, next(contents).tobytes(), i.digest, i.width, i.height) for i in row.images)
        own = (next(tokens), next(tokens), row.seed, row.prompt_length, row.group)
        rows.append(Row(*own, images, earlier, rejected, row.cut, row.untokenised, row.serialized_origin))
    return rows


def _flattened(row: Row) -> list[Row]:
    held = [*row.earlier, row.rejected] if row.rejected else row.earlier
    return [*(sequence for inner in held for sequence in _flattened(inner)), row]


def _split(array: NDArray[Any], lengths: list[int]) -> list[NDArray[Any]]:
    return [array[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


BATCH = Codec(_encode, _decode)
