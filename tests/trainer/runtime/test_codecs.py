"""What ranks send each other arrives as it was, and only as the type that the receiver names."""

import multiprocessing
import pickle
import socket
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

from kubetune_api.errors import InputError, UnreachableError
from kubetune_trainer.data.images import Image
from kubetune_trainer.data.rows import Row
from kubetune_trainer.model.variants.vision import MissingLibraryError
from kubetune_trainer.runtime.codecs import ERROR, TENSORS, Codec, codec_for
from kubetune_trainer.runtime.paging import release
from kubetune_trainer.runtime.topology import Topology
from kubetune_trainer.runtime.world import World
from kubetune_trainer.training.batch_codec import BATCH
from tests.support.commands import call


def sent(codec, value):
    return codec.decode(codec.encode(value))


def test_a_batch_keeps_every_field_of_its_rows():
    def row(first, **others):
        return Row(np.arange(first, first + 3), np.array([-100, first, 250_000]), **others)

    images = (Image("", b"\0\xff", "a", 1, 2), Image("caf\udce9.png", b"", "b", 3, 4))
    held = {"earlier": (row(1), row(2, images=images[:1])), "rejected": row(3, earlier=(row(4),))}
    texts = {"untokenised": "{}", "serialized_origin": "[]"}
    full = row(5, seed=2**64 - 1, prompt_length=1, group="é", images=images, cut=True, **texts, **held)
    assert all(getattr(full, field.name) is not field.default for field in fields(Row))
    arrived = sent(BATCH, rows := [row(0), full, row(6)])
    assert repr(arrived) == repr(rows)
    assert [row.key for row in arrived] == [row.key for row in rows]


def test_tensors_survive_the_release_of_their_pages():
    tensors = {"w@0": torch.ones(2**20, dtype=torch.bfloat16), "empty": torch.empty(0), "count": torch.tensor(3)}
    arrived = sent(TENSORS, tensors)
    release(arrived["w@0"])
    torch.testing.assert_close(arrived, tensors, atol=0, rtol=0)


def gather_on_three_ranks():
    def rank_of(number):
        world, sizes, empty = World.join(topology, number), [], torch.empty
        torch.empty = lambda size, **options: sizes.append(size) or empty(size, **options)
        gathered = world.gather([b"own", bytes(10**6), b""][number], Codec(bytes, bytes))
        assert (gathered, sizes) == (([], []) if number else ([b"own", bytes(10**6), b""], [10**6, 0]))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        topology = Topology(processes_per_node=3, port=listener.getsockname()[1], listener=listener.fileno())
        ranks = [multiprocessing.get_context("fork").Process(target=rank_of, args=[number]) for number in range(3)]
        for rank in ranks:
            rank.start()
    assert [rank.join() or rank.exitcode for rank in ranks] == [0, 0, 0]


def test_a_gather_takes_no_more_room_than_each_rank_sent():
    call(gather_on_three_ranks)


def test_an_error_keeps_its_reason_and_its_words():
    for error, kind in ((MissingLibraryError("caf\udce9"), InputError), (UnreachableError("down"), UnreachableError)):
        assert (type(sent(ERROR, error)), str(sent(ERROR, error))) == (kind, str(error))


def test_only_the_named_type_is_accepted():
    assert sent(codec_for(Path), Path("/a/b")) == Path("/a/b")
    for content in (b'"text"', pickle.dumps([1])):
        with pytest.raises(ValueError, match=r"valid list|decode"):
            codec_for(list[int]).decode(content)
