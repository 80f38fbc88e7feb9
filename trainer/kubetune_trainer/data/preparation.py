"""From a manifest to its rows, and to the base model that fits them. No weight is loaded."""

from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_trainer.data.encoder import Encoder
from kubetune_trainer.data.splits import Splits, load_splits
from kubetune_trainer.model.base import Base
from kubetune_trainer.model.variants import open_base
from kubetune_trainer.parallel.world import World
from kubetune_trainer.tasks import TASKS


def read_data(manifest: Manifest, inputs: Inputs) -> tuple[Encoder, Splits]:
    encoder = TASKS[manifest.spec.task].encoder(open_base(manifest, inputs))
    return encoder, load_splits(encoder)


def prepare(manifest: Manifest, inputs: Inputs, world: World) -> tuple[Base, Encoder, Splits]:
    """Only the rows tell a classifier's labels, so its base is opened again, with those in its `inputs`."""
    encoder, splits = world.leader_first(lambda: read_data(manifest, inputs))
    labels = world.from_leader(lambda: TASKS[manifest.spec.task].labels(encoder, splits))
    base = open_base(manifest, inputs.model_copy(update={"labels": labels})) if labels else encoder.base
    return base, encoder, splits
