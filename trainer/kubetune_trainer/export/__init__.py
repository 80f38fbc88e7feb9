"""The export is made from the base model and a checkpoint, never from the live model.

So it is the same whichever attempt makes it, and frozen weights come out as they were stored, not as training rounded
them.
"""

import shutil
import tempfile
from pathlib import Path

import torch

from kubetune_api.errors import InputError
from kubetune_api.manifest import load_manifest
from kubetune_api.spec import Spec
from kubetune_trainer.adapters import Adapter
from kubetune_trainer.export.card import write_card
from kubetune_trainer.export.peft_format import write_peft_adapter
from kubetune_trainer.export.serving import set_generation_config, write_tokenizer
from kubetune_trainer.inputs import model_fingerprints, refuse_changes
from kubetune_trainer.model.base import Base
from kubetune_trainer.storage.checkpoints import find_damage
from kubetune_trainer.storage.rundir import ADAPTER, JOB, MODEL, RunDirectory
from kubetune_trainer.storage.staging import Staging, sync_tree
from kubetune_trainer.storage.state import load_weights


class Export:
    def __init__(self, spec: Spec, base: Base, directory: RunDirectory, step: int) -> None:
        self._spec, self._base, self._step = spec, base, step
        self._model = base.load(None, torch.device("cpu"))
        named = [name for name in (spec.export.dtype, spec.model.dtype) if name != "auto"]
        self._dtype = getattr(torch, named[0]) if named else self._model.dtype
        self._adapter = Adapter(self._model, spec)
        load_weights(self._adapter.trained(), directory.checkpoint(step))

    def write_adapter(self, folder: Path) -> None:
        folder.mkdir()
        write_peft_adapter(folder, self._adapter, self._base)
        write_tokenizer(folder, self._base)

    def write_merged(self, folder: Path) -> None:
        """This uses the adapter up."""
        self._adapter.merge_and_detach(self._dtype)
        for parameter in self._model.parameters():
            parameter.data = parameter.data.to(self._dtype)
        set_generation_config(self._model, self._base)
        self._model.save_pretrained(folder)
        write_tokenizer(folder, self._base)
        write_card(folder, self._spec, self._base, self._step)


def export_run(spec: Spec, base: Base, directory: RunDirectory, staging: Staging, step: int) -> dict[str, str]:
    """Write adapter/ and model/ as the job asks. Returns the folders by name."""
    export = Export(spec, base, directory, step)
    wanted = {ADAPTER: spec.export.adapter and spec.adapter.type != "none", MODEL: spec.export.merged}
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
    now = model_fingerprints(manifest)
    refuse_changes({name: old for name, old in record.fingerprints.items() if name in now}, now)
    export = Export(manifest.spec, Base(manifest, record), directory, step)
    output.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=output.parent, prefix=f".{output.name}."))
    try:
        export.write_merged(scratch / MODEL)
        sync_tree(scratch / MODEL)
        (scratch / MODEL).replace(output)
    finally:
        shutil.rmtree(scratch)
    return step
