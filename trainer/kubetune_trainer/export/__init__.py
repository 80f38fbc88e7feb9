"""The export is made from the base model and a checkpoint, never from the live model.

So it is the same whichever attempt makes it, and frozen weights come out as they were stored rather than rounded to
bfloat16. Quantisation is no mere rounding, and the adapter has learned around it, so that is applied again.
"""

import shutil
import tempfile
from pathlib import Path

import torch

from kubetune_api.errors import InputError
from kubetune_api.manifest import load_manifest
from kubetune_trainer.adapters import Adapter
from kubetune_trainer.export.card import write_card
from kubetune_trainer.export.peft_format import write_peft_adapter
from kubetune_trainer.inputs import require_same_model
from kubetune_trainer.model.base import Base
from kubetune_trainer.model.serving import write_model, write_tokenizer
from kubetune_trainer.relora import merges_behind
from kubetune_trainer.storage.rundir import ADAPTER, JOB, MODEL, RunDirectory
from kubetune_trainer.storage.seal import find_damage, snapshot_under
from kubetune_trainer.storage.staging import Staging, sync_tree
from kubetune_trainer.storage.state import load_weights


class Export:
    def __init__(self, base: Base, directory: RunDirectory, step: int) -> None:
        self._spec, self._base, self._step = base.manifest.spec, base, step
        snapshot = snapshot_under(directory, step)
        self._snapshot = None if snapshot is None else directory.snapshot(snapshot)
        self._model = base.load(self._snapshot)
        self._adapter = Adapter(self._model, base)
        self._adapter.start(merges_behind(self._spec, snapshot))
        load_weights(self._adapter, directory.checkpoint(step))

    def write_adapter(self, folder: Path) -> None:
        folder.mkdir()
        base = (str(self._snapshot), None) if self._snapshot else (self._base.location, self._base.inputs.model_commit)
        write_peft_adapter(folder, self._model, self._adapter, *base)
        write_tokenizer(folder, self._base)

    def write_merged(self, folder: Path) -> None:
        """This uses the model up."""
        named = [getattr(torch, name) for name in (self._spec.export.dtype, self._spec.model.dtype) if name != "auto"]
        dtype = named[0] if named else self._base.config.dtype or self._model.dtype
        self._adapter.round_as_trained(self._model, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        self._adapter.merge_into(self._model, dtype)
        roles = [f"{role}_id" for role in self._spec.model.special_tokens]
        self._model.config.get_text_config().update({role: getattr(self._base.tokenizer, role) for role in roles})
        write_model(folder, self._model, self._base)
        write_card(folder, self._spec, self._base, self._step)


def export_run(base: Base, directory: RunDirectory, staging: Staging, step: int) -> dict[str, str]:
    """Write adapter/ and model/ as the job asks. Returns the folders by name."""
    spec, export = base.manifest.spec, Export(base, directory, step)
    wanted = {ADAPTER: spec.export.adapter and spec.adapter_type != "none", MODEL: spec.export.merged}
    for name, write in ((ADAPTER, export.write_adapter), (MODEL, export.write_merged)):
        if wanted[name]:
            with staging.publish(directory / name) as draft:
                write(draft)
    return {name: str(directory / name) for name in wanted if wanted[name]}


def export_checkpoint(directory: RunDirectory, step: int | None, output: Path) -> int:
    """Write the merged model of a kept checkpoint, by default the newest, to a new folder. Returns the step."""
    if (record := directory.record()) is None:
        raise InputError(f"{directory.root} is not a run directory: it has no run.json")
    steps = directory.checkpoint_steps()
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
    export = Export(Base(manifest, record), directory, step)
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
