"""Runs a causal language model on rows, and gives back what its head would see."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kubetune_api.errors import InputError
from kubetune_trainer.data.rows import Integers, Row
from kubetune_trainer.model.attention import ROW_ATTENTION
from kubetune_trainer.model.dropout import Layout, seed_device, use_row_dropout
from kubetune_trainer.model.head import Head
from kubetune_trainer.model.positions.scaling import forget_earlier_lengths, longest_unscaled

log = logging.getLogger(__name__)


class Decoder:
    """Rows go end to end, with no padding. A model that cannot take them so gets padded rows, with the same result."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype = model.eval(), dtype
        self.device: torch.device = model.device
        self._layout = Layout()
        forget_earlier_lengths(model)
        with self._autocast():
            self.head = Head(model, dtype)
        self.padded = True
        if obstacle := self._try_without_padding():
            log.info("Rows are padded, because this model cannot take them end to end: %s", obstacle)
        else:
            use_row_dropout(model, self._layout)
        self._dropout_spans_rows = self._probe_dropout()
        if self._dropout_spans_rows:
            log.info("Each row has a forward pass to itself, because this model's dropout cannot be drawn row by row")

    @property
    def longest_shared(self) -> float:
        """A longer row would change what its neighbours in a micro-batch compute."""
        if self.model.training and self._dropout_spans_rows:
            return 0
        return longest_unscaled(self.model.config.get_text_config())

    def set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def tensor(self, values: Integers) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def hidden_states(self, rows: Sequence[Row]) -> Tensor:
        """The head's input at every token of every row, in order: [tokens, width]."""
        lengths = [len(row.input_ids) for row in rows]
        seed_device(self.device, rows[0].seed)  # for any draw that is not made row by row
        if self.padded:
            real = np.arange(max(lengths)) < np.array(lengths)[:, None]
            input_ids = np.zeros(real.shape, dtype=np.int64)
            input_ids[real] = np.concatenate([row.input_ids for row in rows])
            hidden = self._run(input_ids=self.tensor(input_ids), attention_mask=self.tensor(real.astype(np.int64)))
            return hidden[self.tensor(np.flatnonzero(real))]
        self._layout.lengths, self._layout.seeds = lengths, [row.seed for row in rows]
        return self._run(
            input_ids=self.tensor(np.concatenate([row.input_ids for row in rows]))[None],
            position_ids=self.tensor(np.concatenate([np.arange(length) for length in lengths]))[None],
            layout=self._layout,
        )

    def _run(self, **inputs: Any) -> Tensor:
        """Call the whole model, so that all it does before the head is done, but hand the head no positions."""
        taken = []

        def intercept(_head: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :0]

        with self._autocast(), self.head.layer.register_forward_pre_hook(intercept):
            self.model(**inputs, use_cache=False)
        return taken[0].flatten(0, 1)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _probe_tokens(self) -> list[Integers]:
        return np.split(np.arange(1, 13) * (self.head.layer.out_features // 16), 3)

    @torch.no_grad()
    def _probe_dropout(self) -> bool:
        """Whether one row's seed has any effect on another row."""
        if self.padded and any(isinstance(module, nn.Dropout) and module.p for module in self.model.modules()):
            return True
        ids = self._probe_tokens()[0]
        self.set_training(True)
        both, new_first, new_last = (
            self.hidden_states([Row(ids, ids, seed) for seed in seeds]) for seeds in ((0, 1), (2, 1), (0, 2))
        )
        return max(_distance(both[4:], new_first[4:]), _distance(both[:4], new_last[:4])) > 1e-3

    @torch.no_grad()
    def _try_without_padding(self) -> str | None:
        """Switch to rows end to end if that gives what the stock model gives. Otherwise say what is in the way."""
        first, other, last = (Row(ids, ids) for ids in self._probe_tokens())
        tolerance = 1e-4 if self.dtype == torch.float32 else 1e-1
        expected = self.hidden_states([last])
        forked = np.concatenate([last.input_ids[:2], other.input_ids[:2]])
        if _distance(self.hidden_states([Row(forked, forked)])[:2], expected[:2]) > tolerance:
            raise InputError("model.name: this model's tokens see those after them; it is not a causal language model")

        layer_types = set(getattr(self.model.config.get_text_config(), "layer_types", None) or ())
        if unusual := layer_types - {"full_attention", "sliding_attention"}:
            return f"it has {min(unusual)} layers"
        stock = self.model.config._attn_implementation
        try:
            self.model.set_attn_implementation(ROW_ATTENTION)
            self.padded = False
            after_first, after_other = (self.hidden_states([before, last])[4:] for before in (first, other))
            if _distance(after_first, expected) < tolerance and _distance(after_first, after_other) < tolerance / 100:
                return None
            obstacle = "one row would affect the next"
        except Exception as error:  # Model code that does not expect our attention fails in any way it likes.
            obstacle = str(error)
        self.model.set_attn_implementation(stock)
        self.padded = True
        return obstacle


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one.float() - other.float()).norm() / other.float().norm())
