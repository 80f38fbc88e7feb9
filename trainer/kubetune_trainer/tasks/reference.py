"""The reference model's log-probabilities, for DPO, KTO and NPO. The reference is the model at the start of the run.

They are computed before the first step and kept in every checkpoint. So there is no second model in memory, and no
merge or resume can change them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from kubetune_trainer.data.rows import TOKENS_VERSION, Row, Rows
from kubetune_trainer.runtime.device import to_device

N = TypeVar("N")
_FILE = "reference.safetensors"


@dataclass
class Reference(Generic[N]):
    of_sides: Callable[[N, Sequence[Row]], Tensor]
    is_needed: Callable[[Row], bool] = lambda _: True
    further_rows: Callable[[Rows], Rows] | None = None
    """Makes rows that the loss also needs of a whole step or split. They differ between epochs, as the steps do."""
    is_outdated: bool = False
    """Whether it was loaded from a release that gave the rows other tokens, which it may therefore lack."""
    _known: dict[int, float] = field(default_factory=dict)

    def measure(self, runner: N, rows: Sequence[Row]) -> Tensor:
        """Compute the log-probability of each side of each row: [rows, sides]."""
        return self.of_sides(runner, [side for row in rows for side in row.sides]).view(len(rows), -1)

    def needed_for(self, rows: Rows) -> list[Rows]:
        return [rows, self.further_rows(rows)] if self.further_rows else [rows]

    def lacks(self, row: Row) -> bool:
        return self.is_needed(row) and any(side.key not in self._known for side in row.sides)

    def note(self, row: Row, values: Sequence[float]) -> None:
        for side, value in zip(row.sides, values, strict=False):
            self._known.setdefault(side.key, value)

    def of(self, sides: Sequence[Row], device: torch.device) -> Tensor:
        """Look up the sides' log-probabilities, with zero for those that need none."""
        values = [self._known[side.key] if self.is_needed(side) else 0.0 for side in sides]
        return to_device(torch.tensor(values, dtype=torch.float64), device)

    def files(self) -> dict[str, bytes]:
        keys = sorted(self._known)
        values = torch.tensor([self._known[key] for key in keys], dtype=torch.float64)
        tensors = {"keys": torch.tensor(keys, dtype=torch.int64), "values": values}
        return {_FILE: save(tensors | {"tokens_version": torch.tensor(TOKENS_VERSION)})}

    def load(self, folder: Path) -> None:
        saved = load_file(folder / _FILE)
        self.is_outdated = int(saved.get("tokens_version", 0)) != TOKENS_VERSION
        self._known = dict(zip(saved["keys"].tolist(), saved["values"].tolist(), strict=True))
