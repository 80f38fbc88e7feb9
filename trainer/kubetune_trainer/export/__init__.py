"""The export is made from the base model and a checkpoint, never from the live model.

So it is the same whichever attempt makes it, and frozen weights come out as they were stored rather than rounded to
bfloat16. Quantisation is no mere rounding, and the adapter has learned around it, so that is applied again.
"""

import shutil
import tempfile
from pathlib import Path

from kubetune_api.errors import InputError
from kubetune_api.manifest import load_manifest
from kubetune_trainer.export.upload import upload
from kubetune_trainer.export.writer import Export
from kubetune_trainer.inputs import require_same_model
from kubetune_trainer.model.base import Base
from kubetune_trainer.model.variants import open_base
from kubetune_trainer.storage.rundir import ADAPTER, JOB, MODEL, RunDirectory
from kubetune_trainer.storage.seal import find_damage
from kubetune_trainer.storage.staging import Staging, sync_tree


def export_run(base: Base, directory: RunDirectory, staging: Staging, step: int) -> dict[str, str]:
    """Write adapter/ and model/ as the job asks, and upload them. Returns the folders by name."""
    spec, export = base.manifest.spec, Export(base, directory, step)
    wanted = {ADAPTER: spec.export.adapter and spec.adapter_type != "none", MODEL: spec.export.merged}
    for name, write in ((ADAPTER, export.write_adapter), (MODEL, export.write_merged)):
        if wanted[name]:
            with staging.publish(directory / name) as draft:
                write(draft)
    folders = {name: str(directory / name) for name in wanted if wanted[name]}
    upload(spec.export, folders)
    return folders


def export_checkpoint(directory: RunDirectory, step: int | None, output: Path) -> int:
    """Write the merged model of a kept checkpoint, by default the newest, to a new folder. Returns the step."""
    record, steps = directory.begun(), directory.checkpoint_steps()
    if step is None:
        step = max(steps, default=0)
    if step not in steps:
        kept = ", ".join(map(str, steps)) or "none"
        raise InputError(f"{directory.root} has no such checkpoint. The steps that it keeps: {kept}")
    if damage := find_damage(directory, record.run_id, step):
        raise InputError(f"{directory.checkpoint(step)} is damaged: {damage}. Choose another with --step")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} already exists. Choose a new or empty folder")

    manifest = load_manifest(directory / JOB)
    require_same_model(manifest, record)
    export = Export(open_base(manifest, record), directory, step)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=output.parent, prefix=f".{output.name}."))
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}") from None
    try:
        export.write_merged(scratch / MODEL)
        sync_tree(scratch / MODEL)
        (scratch / MODEL).replace(output)
    finally:
        shutil.rmtree(scratch)
    return step
