"""The live model, as a task or an evaluation may use it between updates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from kubetune_trainer.adapters.cache import AdapterCache
from kubetune_trainer.data.rows import Integers, Row, Rows
from kubetune_trainer.model.forward.runner import ModelRunner
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.generation.sampler import Sampler, StoppedError
from kubetune_trainer.parallel.strategy import Strategy
from kubetune_trainer.runtime.world import World
from kubetune_trainer.tasks.objective import Floats
from kubetune_trainer.training.micro_batches import MicroBatcher


@dataclass(frozen=True)
class LivePolicy:
    world: World
    runner: ModelRunner
    strategy: Strategy
    batcher: MicroBatcher
    adapter_cache: AdapterCache
    sampler: Sampler | None
    should_stop: Callable[[], bool]

    def sample(self, prompts: Sequence[Row], decoding: Decoding) -> list[Integers]:
        assert self.sampler
        with self.adapter_cache.keeping():
            return self.sampler.sample(prompts, decoding, self.should_stop)

    def measure(self, function: Callable[[Any, Sequence[Row]], Tensor], rows: Rows, width: int) -> Floats:
        def forward(own_rows: Sequence[Row], _: Tensor) -> Tensor:
            return self.strategy.forward(function, self.runner, own_rows)

        self.runner.set_training(False)
        with self.adapter_cache.keeping():
            return self.batcher.map(forward, rows, np.ones(len(rows)), 0, width).cpu().numpy()

    def stop_if_signalled(self) -> None:
        if self.should_stop():
            raise StoppedError
