"""The base class that runs a model on rows, so that a row's output does not depend on its micro-batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kubetune_trainer.data.rows import Integers, Row
from kubetune_trainer.model.forward.batch_info import PackedBatchInfo
from kubetune_trainer.model.forward.blocks import checkpoint_activations
from kubetune_trainer.model.forward.dropout import seed_device, token_keys, use_row_dropout
from kubetune_trainer.model.forward.experts import route_without_autocast
from kubetune_trainer.model.forward.routing import Routing
from kubetune_trainer.model.kernels.cross_entropy import LossKernel
from kubetune_trainer.model.positions.rope_scaling import forget_earlier_lengths, longest_unscaled
from kubetune_trainer.runtime.device import to_device


class SeedEffect(NamedTuple):
    """Which rows' outputs change with one row's dropout seed."""

    on_itself: bool
    on_others: bool


class ModelRunner(ABC):
    def __init__(self, model: Any, dtype: torch.dtype, attention: str) -> None:
        self.model, self.dtype = model.eval(), dtype
        if attention == "eager":
            model.set_attn_implementation(attention)
        self.device: torch.device = model.device
        self.padded = True
        self.in_lockstep = False
        """Whether every forward pass must call the same modules on every rank, whatever the rows."""
        self._batch_info = PackedBatchInfo()
        self.routing = Routing(model, self._batch_info)
        self._dropout_spans_rows = False
        route_without_autocast(model)
        use_row_dropout(model, self._batch_info)
        forget_earlier_lengths(model)

    @property
    def may_run_rows_singly(self) -> bool:
        """Whether a micro-batch may take a forward pass for each row."""
        return self._dropout_spans_rows or longest_unscaled(self.model.config.get_text_config()) < math.inf

    @property
    def attention(self) -> str:
        """The attention kernel that runs, for the log."""
        return f"transformers' {self.model.config._attn_implementation} on padded rows"

    def checkpoint_activations(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            checkpoint_activations(module, self._batch_info)

    def use_loss_kernel(self, kernel: LossKernel) -> None:  # noqa: B027
        """Compute the language-model loss with this kernel, if there is such a loss."""

    def set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def tensor(self, values: Integers) -> Tensor:
        return to_device(torch.from_numpy(values), self.device)

    @abstractmethod
    def _forward(self, rows: Sequence[Row]) -> Tensor:
        """Run one forward pass. The rows' outputs are concatenated in the first dimension."""

    def _outputs(self, rows: Sequence[Row]) -> Tensor:
        if len(rows) > 1 and (self._affect_each_other(rows) or (self.in_lockstep and self.may_run_rows_singly)):
            return torch.cat([self._outputs([row]) for row in rows])
        self._batch_info.lengths, self._batch_info.seeds = (
            [len(row.input_ids) for row in rows],
            [row.seed for row in rows],
        )
        self._batch_info.bounds = self._batch_info.sharing = None
        self._draw_dropout_keys()
        seed_device(self.device, rows[0].seed)  # for any draw that is not made row by row
        with self.routing.of_pass(rows, self.padded), self._autocast():
            return self._forward(rows)

    def _draw_dropout_keys(self) -> None:
        info, longest = self._batch_info, max(self._batch_info.lengths)
        if not (info.draws_masks and self.model.training):
            return
        keys = token_keys(info.seeds, [longest] * len(info.seeds) if self.padded else info.lengths)
        info.token_keys = to_device(torch.from_numpy(keys), self.device)
        info.row_keys = info.token_keys[::longest] if self.padded else None

    def _affect_each_other(self, rows: Sequence[Row]) -> bool:
        longest = longest_unscaled(self.model.config.get_text_config())
        return (self.model.training and self._dropout_spans_rows) or any(len(row.input_ids) > longest for row in rows)

    def _pad(self, rows: Sequence[Row], pad_id: int = 0) -> dict[str, Tensor]:
        real = np.arange(max(self._batch_info.lengths)) < np.array(self._batch_info.lengths)[:, None]
        input_ids = np.full(real.shape, pad_id)
        input_ids[real] = np.concatenate([row.input_ids for row in rows])
        return {"input_ids": self.tensor(input_ids), "attention_mask": self.tensor(real.astype(np.int64))}

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def _probe_tokens(self) -> list[Integers]:
        return np.split(np.arange(1, 13) * (self.model.config.get_text_config().vocab_size // 16), 3)

    @torch.no_grad()
    def _probe_dropout(self) -> SeedEffect:
        ids = self._probe_tokens()[0]
        self.set_training(True)
        both, new_first, new_last = (
            self._outputs([Row(ids, ids, seed) for seed in seeds]).chunk(2) for seeds in ((0, 1), (2, 1), (0, 2))
        )
        on_others = max(distance(both[1], new_first[1]), distance(both[0], new_last[0]))
        return SeedEffect(not torch.equal(both[0], new_first[0]), on_others > 1e-3)


def distance(one: Tensor, other: Tensor) -> float:
    return float((one.float() - other.float()).norm() / other.float().norm())
