"""A task: how its rows are read and encoded, its loss, and the traits that other layers ask about."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.formats.columns import ColumnFinder
from kubetune_trainer.data.sampling.splits import Splits
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.variants import open_model_source
from kubetune_trainer.model.weights.weight_files import WeightFiles
from kubetune_trainer.tasks.objective import Objective


@dataclass(frozen=True, kw_only=True)
class Task:
    find_columns: ColumnFinder
    objective: type[Objective[Any]]
    encoder_class: type[Encoder] = Encoder
    count_labels: Callable[[Manifest, Inputs, Encoder, Splits], dict[str, int]] | None = None
    """For a classifier: counts the training rows of each class."""
    frozen: Callable[[ModelSource], ModelSource | None] = lambda _: None
    """Opens the second model that the loss reads, if any: a teacher, or the job's own source for its starting model."""
    sides: int = 1
    """How many replies a row has: two for a preference pair."""
    forgets: bool = False
    """Whether a row is to be unlearned unless it says otherwise."""
    continues_text: bool = False
    """Whether `generate` continues a prompt as plain text, with no template."""

    @property
    def classifies(self) -> bool:
        return self.count_labels is not None

    def open_model(self, manifest: Manifest, inputs: Inputs) -> ModelSource:
        """Open the job's base model with the head that this task needs. No weight is loaded."""
        return open_model_source(manifest, inputs, self.classifies)

    def weight_files(self, base: ModelSource) -> list[WeightFiles]:
        """List the pretrained models that a run reads."""
        frozen = self.frozen(base)
        return base.weight_files() + (frozen.weight_files() if frozen and frozen is not base else [])

    def encoder(self, base: ModelSource) -> Encoder:
        return self.encoder_class(base, base.manifest, self.find_columns, self.forgets)
