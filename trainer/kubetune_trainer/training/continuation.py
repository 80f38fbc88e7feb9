"""Loads the state with which training.continueFrom starts a run.

The earlier run is read only at step 0. From the first checkpoint after that, this run has all that it needs.
"""

import logging
import shutil
from pathlib import Path

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Origin
from kubetune_trainer.inputs.origin import FIELD, directory_of
from kubetune_trainer.parallel.strategy import Strategy
from kubetune_trainer.storage.metadata import read_snapshot_metadata
from kubetune_trainer.storage.sharded_state import OPTIMIZER, WEIGHTS, ShardedStateDict

log = logging.getLogger(__name__)


def copy_snapshot(manifest: Manifest, origin: Origin, folder: Path) -> None:
    assert origin.snapshot is not None
    source = directory_of(manifest).snapshot(origin.snapshot)
    if (metadata := read_snapshot_metadata(source)) is None:
        raise InputError(f"{FIELD}: {source} is missing")
    for name in metadata.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def load_state(manifest: Manifest, origin: Origin, strategy: Strategy) -> None:
    """Give the live model the earlier run's trained weights, and its optimizer that run's state."""
    folder = directory_of(manifest).checkpoint(origin.step)
    weights = ShardedStateDict.read(folder, WEIGHTS)
    if unmatched := sorted(weights.names ^ strategy.adapter.tensors().keys()):
        raise InputError(f"{FIELD}: this job and {folder} train other tensors: only one has {unmatched[0]}")
    strategy.load_state_dict(weights)
    strategy.load_optimizer_state_dict(ShardedStateDict.read(folder, OPTIMIZER))
    log.info("Continuing from step %d of run %s", origin.step, origin.run_id)
