"""Trains the rows of new tokens in a table that is otherwise frozen, with no optimizer state for the rest."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from kubetune_trainer.model.vocabulary import token_tables


class NewRows(nn.Module):
    def __init__(self, table: Tensor, ids: range) -> None:
        super().__init__()
        self.ids = ids
        self.rows = nn.Parameter(table[ids.start : ids.stop].to(torch.float32, copy=True))

    def forward(self, table: Tensor) -> Tensor:
        return table.slice_scatter(self.rows.to(table), 0, self.ids.start, self.ids.stop)

    def install(self, module: nn.Module) -> None:
        parametrize.register_parametrization(module, "weight", self)


def new_rows_for(model: Any, ids: range) -> dict[str, NewRows]:
    """By the name of each frozen table: the embeddings and the head, which share their rows if they are tied."""
    tables = token_tables(model)
    frozen = {name: m.weight for name, m in model.named_modules() if m in tables and not m.weight.requires_grad}
    shared = {id(table): NewRows(table, ids) for table in frozen.values()} if ids else {}
    return {name: shared[id(table)] for name, table in frozen.items() if shared}
