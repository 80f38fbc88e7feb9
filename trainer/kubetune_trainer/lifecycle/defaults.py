"""Keeps a run on the defaults with which it began, where its id does not tell them."""

import logging
from dataclasses import replace

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.runid import run_id
from kubetune_trainer.storage.rundir import RunDirectory, how_to_start_again

log = logging.getLogger(__name__)


def as_begun(manifest: Manifest, directory: RunDirectory) -> Manifest:
    """Return the manifest with which the run in this directory goes on. Refuse one that would train it otherwise."""
    spec, record = manifest.spec, directory.record()
    if record is None or record.run_id != run_id(spec):
        return manifest
    if record.changed_defaults is not None:
        if fields := sorted({*spec.changed_defaults} ^ {*record.changed_defaults}):
            names = " and ".join(f"training.{field}" for field in fields)
            raise InputError(
                f"{directory.root} holds another run, which differs in {names}: a classifier's default has the run id "
                f"of the value that release 0.1.0 used. Undo the change, or {how_to_start_again()}"
            )
        return manifest
    if not (spec.changed_defaults and directory.holds_work()):
        return manifest
    kept = {field: spec.dependent_defaults()["training", field] for field in spec.changed_defaults}
    values = " and ".join(f"training.{field} {value:g}" for field, value in kept.items())
    log.warning(f"This run began under release 0.1.0, and keeps its {values}. For today's, {how_to_start_again()}")
    return replace(manifest, spec=spec.with_released_defaults())
