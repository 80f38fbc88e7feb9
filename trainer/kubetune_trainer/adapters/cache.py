"""Keeps what follows from an adapter's weights alone, over the passes between which none of them changes.

That is DoRA's row norms, each of which costs a float32 copy of its matrix, and the joined and cast A and B, which a
sampler would make anew for every token.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from kubetune_trainer.adapters.layer import LowRankLinear
from kubetune_trainer.adapters.lora import DoraLinear


class AdapterCache:
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._is_keeping, self._layers = False, list[LowRankLinear]()
        for block in blocks:
            self._layers += (own := [layer for layer in block.modules() if isinstance(layer, LowRankLinear)])
            # As a block is entered its weights have been gathered, and its compiled code has not begun.
            if layers := [layer for layer in own if isinstance(layer, DoraLinear)]:
                block.register_forward_pre_hook(partial(self._fill, layers))

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """No pass inside may follow a change to the weights."""
        self._reset(is_keeping=True)
        try:
            yield
        finally:
            self._reset(is_keeping=False)

    def _reset(self, is_keeping: bool) -> None:
        self._is_keeping = is_keeping
        for layer in self._layers:
            layer.kept_factors = [] if is_keeping else None
            if isinstance(layer, DoraLinear):
                layer.kept_norms = None

    def _fill(self, layers: list[DoraLinear], *_: Any) -> None:
        for layer in layers:
            if self._is_keeping and layer.kept_norms is None:
                layer.kept_norms = layer.row_norms()
