"""Watches the routers in a train step: the balancing loss of each row, and how many tokens each expert gets.

Hooks only note tensors, and the sums are taken once a pass has ended. So a block that is recomputed does the same work
both times, and adds nothing twice.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kubetune_api.errors import InputError
from kubetune_trainer.data.rows import Row, sequences_of
from kubetune_trainer.model.forward.batch_info import PackedBatchInfo
from kubetune_trainer.model.forward.dropout import uncompiled
from kubetune_trainer.model.weights.balancing import balancing_coefficient, router_outputs, switch_balancing
from kubetune_trainer.model.weights.experts import fused_experts, stacks_of
from kubetune_trainer.runtime.device import to_device


@dataclass
class _Pass:
    logits: list[Tensor] = field(default_factory=list)
    choices: dict[int, Tensor] = field(default_factory=dict)
    """By the block of experts."""


@dataclass
class _MicroBatch:
    shares: dict[int, float]
    """Each sequence's weight in the step's mean, by the identity of its tokens."""
    losses: list[Tensor] = field(default_factory=list)


class Routing:
    def __init__(self, model: Any, batch_info: PackedBatchInfo) -> None:
        settings, blocks = model.config.get_text_config(), list(fused_experts(model).values())
        self.coefficient = balancing_coefficient(settings)
        self._top_k, self._batch_info, self._device = (
            getattr(settings, "num_experts_per_tok", 0),
            batch_info,
            model.device,
        )
        self._counts = [stacks_of(block)[0].shape[0] for block in blocks]
        if self._counts and isinstance(self._top_k, int) and self._top_k > max(self._counts):
            raise InputError(f"model.config.num_experts_per_tok is {self._top_k}, of only {max(self._counts)} experts")
        self._rows: _MicroBatch | None = None
        self._pass: _Pass | None = None
        self._totals = torch.zeros(0)
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._note_choices, number), with_kwargs=True)
        for router, index in router_outputs(model).items() if self.coefficient else ():
            router.register_forward_hook(partial(self._note_logits, index))
        switch_balancing(model.config, on=False)

    def begin_step(self) -> None:
        if self._counts or self.coefficient:
            self._totals = torch.zeros(1 + sum(self._counts), dtype=torch.float64, device=self._device)

    def with_loss(
        self, forward: Callable[[], tuple[Tensor, Tensor]], rows: Sequence[Row], share: float
    ) -> tuple[Tensor, Tensor]:
        """Run an objective on a micro-batch, and add to its loss. Each row has `share` in the step's mean."""
        if not len(self._totals):
            return forward()
        self._rows = watched = _MicroBatch({})
        for sequences in (sequences_of(row.sides) for row in rows):
            real = sum(len(sequence.input_ids) > 1 for sequence in sequences)  # The others are there for lockstep.
            watched.shares |= {id(s.input_ids): share / real if len(s.input_ids) > 1 else 0 for s in sequences}
        try:
            loss, scores = forward()
        finally:
            self._rows = None
        return sum(watched.losses, loss), scores

    @contextmanager
    def of_pass(self, sequences: Sequence[Row], padded: bool) -> Iterator[None]:
        self._pass = noted = _Pass() if self._rows and torch.is_grad_enabled() else None
        try:
            yield
        finally:
            self._pass = None
        if noted and self._rows:
            self._add(noted, self._rows, sequences, padded)

    def metrics(self, all_reduce_: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Sum the step's figures over the ranks, which all call this together."""
        if not len(self._totals):
            return {}
        loss, *loads = all_reduce_(self._totals).cpu().split([1, *self._counts])
        metrics = {"routerLoss": loss.item()} if self.coefficient else {}
        if loads := [load for load in loads if load.any()]:
            metrics["expertLoad"] = float(np.mean([(load.max() / load.mean()).item() for load in loads]))
            metrics["idleExperts"] = (torch.cat(loads) == 0).double().mean().item()
        return metrics

    @uncompiled
    def _note_choices(
        self, number: int, _block: nn.Module, arguments: tuple[Tensor, ...], named: dict[str, Any]
    ) -> None:
        if self._pass:
            self._pass.choices[number] = arguments[1] if len(arguments) > 1 else named["top_k_index"]

    @uncompiled
    def _note_logits(self, index: int, _router: nn.Module, _arguments: Any, output: Any) -> None:
        if self._pass:
            self._pass.logits.append((output[index] if isinstance(output, tuple) else output).flatten(0, -2))

    def _add(self, noted: _Pass, watched: _MicroBatch, sequences: Sequence[Row], padded: bool) -> None:
        """Count every token of every sequence once, whether it was computed for several, or beside padding."""
        lengths, sharing = np.array(self._batch_info.lengths), self._batch_info.sharing
        shares = np.array([watched.shares[id(sequence.input_ids)] for sequence in sequences])
        owners = np.repeat(np.arange(len(lengths)), lengths)
        real = np.arange(lengths.max()) < lengths[:, None]
        computed = len(sharing.kept) if sharing else real.size if padded else len(owners)
        sources = sharing.sources if sharing else self._tensor(np.flatnonzero(real) if padded else np.arange(computed))

        counted = self._tensor((shares[owners] > 0).astype(np.float64))
        for number, load in enumerate(self._totals[1:].split(self._counts) if self._counts else ()):
            choices = noted.choices.get(number)
            if choices is not None and len(choices) == computed:  # An image encoder's are not the row's tokens.
                load.index_add_(0, choices[sources].flatten(), counted[:, None].expand(-1, choices.shape[1]).flatten())
        if self.coefficient and (logits := [layer for layer in noted.logits if len(layer) == computed]):
            losses = self._balancing_losses(logits, sources, self._tensor(owners), lengths)
            loss = losses.double() @ self._tensor(shares)
            self._totals[0] += loss.detach()
            watched.losses.append(self.coefficient * loss)

    def _balancing_losses(self, logits: list[Tensor], sources: Tensor, owners: Tensor, lengths: Any) -> Tensor:
        """For each sequence: the experts' count, times the dot product of their mean choices and mean probabilities."""
        chosen = torch.zeros_like(logits[0], dtype=torch.float32)
        probabilities, ones = torch.zeros_like(chosen), torch.ones_like(chosen)
        for layer in logits:
            probabilities = probabilities + layer.softmax(-1, dtype=torch.float32)
            chosen.scatter_add_(1, layer.detach().topk(self._top_k).indices, ones)
        by_token = torch.stack([chosen, probabilities], 1).index_select(0, sources)
        sums = by_token.new_zeros(len(lengths), *by_token.shape[1:]).index_add(0, owners, by_token)
        means = sums / self._tensor(lengths * len(logits))[:, None, None]
        return (means[:, 0] * means[:, 1]).sum(1) * chosen.shape[1]

    def _tensor(self, values: Any) -> Tensor:
        return to_device(torch.from_numpy(values), self._device)
