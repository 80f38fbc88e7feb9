"""The batched sampler. It splits the prompts between the ranks, and drops each row from its batch as it ends."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from kubetune_api.errors import InputError
from kubetune_trainer.data.rows import Integers, Row
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.generation.batches import Batch, PackedBatch, PaddedBatch
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.generation.memory import cache_bytes, rows_that_fit
from kubetune_trainer.model.positions.rope_scaling import longest_unscaled
from kubetune_trainer.runtime.heartbeat import tick
from kubetune_trainer.runtime.world import World

log = logging.getLogger(__name__)


class StoppedError(Exception):
    """Some rank was told to stop, so all have abandoned their work."""


@dataclass
class Sampler:
    runner: DecoderRunner
    world: World = field(default_factory=World.alone)
    longest_input: float = math.inf
    """The positions that the model has. A reply is cut where they end."""
    pass_tokens: int = 4096
    """The most tokens of prompts in one forward pass."""
    forward: Callable[..., Any] = lambda function, *arguments: function(*arguments)
    """The strategy's, where the weights may be sharded."""
    taken_bytes: int = 0
    """The device's memory that is not for the KV cache. By default it is the model's weights."""
    most_rows: int = 256
    """The most rows in a batch. It is halved whenever one runs out of memory."""

    def sample(
        self, prompts: Sequence[Row], decoding: Decoding, should_stop: Callable[[], bool] = lambda: False
    ) -> list[Integers]:
        """Generate a reply to each row's `input_ids`, through its stop token, with draws from the row's `seed`.

        All ranks call it together, and each gets every reply. They ask `should_stop` together before each pass.
        """
        if longest := max(
            (len(row.input_ids) for row in prompts if len(row.input_ids) >= self.longest_input), default=0
        ):
            raise InputError(f"a prompt has {longest:,} tokens, and the model takes at most {self.longest_input:,}")
        prompts = [replace(row, labels=row.input_ids, earlier=()) for row in prompts]  # Equal prompts get one key.
        # Ranks in lockstep must run an image encoder together, so each takes every row.
        is_split = not (self.runner.in_lockstep and self.runner.takes_images)
        own = _rows_of_rank(prompts, self.world) if is_split else list(range(len(prompts)))
        with torch.no_grad():
            replies = self.forward(self._generate, {row: prompts[row] for row in own}, decoding, should_stop)
        return self._gathered(replies if is_split or self.world.is_rank0 else {}, len(prompts))

    def _generate(
        self, prompts: dict[int, Row], decoding: Decoding, should_stop: Callable[[], bool]
    ) -> dict[int, list[int]]:
        def any_rank_goes_on(this_one_does: bool = True) -> bool:
            tick()
            if should_stop():
                raise StoppedError
            return self.world.any(this_one_does)[0]

        replies: dict[int, list[int]] = {}
        while waiting := [row for row in prompts if row not in replies]:
            try:
                for rows in self._batches(waiting, prompts, decoding):
                    finished = self._complete([prompts[row] for row in rows], decoding, any_rank_goes_on)
                    replies.update(zip(rows, finished, strict=True))
            except torch.OutOfMemoryError:
                if self.runner.in_lockstep or len(rows) == 1:
                    raise
                self.most_rows = len(rows) // 2
                log.warning("Out of device memory; going on with %d replies at a time", self.most_rows)
        while any_rank_goes_on(False):
            if self.runner.in_lockstep:
                self.runner.hidden_states([Row(token := np.zeros(1, dtype=np.int64), token)])
        return replies

    def _batches(self, rows: list[int], prompts: dict[int, Row], decoding: Decoding) -> Iterator[list[int]]:
        """Split rows, longest first, into batches whose cache fits, and whose rows do not affect each other."""
        model = self.runner.model
        room = cache_bytes(self.runner.device, self.taken_bytes or model.get_memory_footprint())
        while rows:
            first = prompts[rows[0]]
            tokens = int(min(len(first.input_ids) + decoding.max_new_tokens, self.longest_input))
            most = min(self.most_rows, rows_that_fit(model.config.get_text_config(), self.runner.dtype, tokens, room))
            batch = rows[: math.ceil(len(rows) / math.ceil(len(rows) / most))]
            if self.runner.takes_images or self._is_rescaled(tokens):
                alone = self._is_rescaled(tokens) or first.images
                batch = [row for row in batch if prompts[row].key == first.key or not (alone or prompts[row].images)]
            yield batch
            taken = set(batch)
            rows = [row for row in rows if row not in taken]

    def _is_rescaled(self, tokens: int) -> bool:
        """Whether RoPE's frequencies would come to depend on the longest row of a pass."""
        return tokens > longest_unscaled(self.runner.model.config.get_text_config())

    def _complete(self, prompts: list[Row], decoding: Decoding, before_pass: Callable[[], object]) -> list[list[int]]:
        lengths = np.array([len(prompt.input_ids) for prompt in prompts])
        room = np.minimum(decoding.max_new_tokens, self.longest_input - lengths).astype(np.int64)
        packs = self.runner.can_cache_packed_rows and not self._is_rescaled(lengths.max() + decoding.max_new_tokens)
        generators = [np.random.default_rng(prompt.seed) for prompt in prompts]
        replies: list[list[int]] = [[] for _ in prompts]
        with self.runner.generating(packs):
            batch: Batch = (
                PackedBatch(self.runner, prompts, int(room.max()), self.pass_tokens)
                if packs
                else PaddedBatch(self.runner, prompts)
            )
            hidden, active = batch.start(before_pass), np.arange(len(prompts))
            while True:
                logits = self.runner.head.logits(hidden)
                tokens = decoding.choose(logits, [generators[row] for row in active]).cpu().numpy()
                for row, token in zip(active.tolist(), tokens.tolist(), strict=True):
                    replies[row].append(token)
                goes_on = ~np.isin(tokens, decoding.stop_ids) & (len(replies[active[0]]) < room[active])
                if not goes_on.any():
                    return replies
                if not goes_on.all():
                    batch.keep(kept := _closing_gaps(goes_on))
                    active, tokens = active[kept], tokens[kept]
                before_pass()
                hidden = batch.append(tokens)

    def _gathered(self, own: dict[int, list[int]], count: int) -> list[Integers]:
        lengths = self.world.all_reduce_(
            torch.tensor([len(own.get(row, ())) for row in range(count)], dtype=torch.int64)
        )
        bounds = [0, *lengths.cumsum(0).tolist()]
        tokens = np.zeros(bounds[-1], dtype=np.int64)
        for row, reply in own.items():
            tokens[bounds[row] : bounds[row + 1]] = reply
        self.world.all_reduce_(torch.from_numpy(tokens))
        return [tokens[start:end] for start, end in pairwise(bounds)]


def _rows_of_rank(prompts: Sequence[Row], world: World) -> list[int]:
    """Return this rank's rows, longest first. Those with one prompt stay together, if there are enough prompts."""
    order = sorted(range(len(prompts)), key=lambda row: (-len(prompts[row].input_ids), prompts[row].key))
    if len(keys := list(dict.fromkeys(prompts[row].key for row in order))) < world.size:
        return order[world.rank :: world.size]
    own = set(keys[world.rank :: world.size])
    return [row for row in order if prompts[row].key in own]


def _closing_gaps(kept: Any) -> Integers:
    """Return the indices of the kept rows, in the order that moves the fewest: the last ones fill the gaps."""
    order = np.arange(count := int(kept.sum()))
    order[~kept[:count]] = count + np.flatnonzero(kept[count:])
    return order
