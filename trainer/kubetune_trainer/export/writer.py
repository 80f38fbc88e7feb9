"""Writes one checkpoint as an adapter, or as a merged model."""

from pathlib import Path

import torch

from kubetune_api.records import AdapterRecord
from kubetune_api.runid import run_id
from kubetune_trainer.adapters import Adapter
from kubetune_trainer.adapters.stored import RECORD
from kubetune_trainer.export.card import write_card
from kubetune_trainer.export.peft_format import write_peft_adapter
from kubetune_trainer.model.base import Base
from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.storage.seal import snapshot_under
from kubetune_trainer.storage.state import load_weights


class Export:
    def __init__(self, base: Base, directory: RunDirectory, step: int) -> None:
        self._spec, self._base, self._step = base.manifest.spec, base, step
        self._snapshot_step = snapshot = snapshot_under(directory, step)
        self._snapshot = None if snapshot is None else directory.snapshot(snapshot)
        self._model = base.load(self._snapshot)
        self._adapter = Adapter(self._model, base, snapshot)
        self._adapter.start()
        load_weights(self._adapter, directory.checkpoint(step))

    def write_adapter(self, folder: Path) -> None:
        folder.mkdir()
        base = (str(self._snapshot), None) if self._snapshot else (self._base.location, self._base.inputs.model_commit)
        write_peft_adapter(folder, self._model, self._adapter, self._base.peft_task, *base)
        record = AdapterRecord(
            type=self._spec.adapter_type,
            run_id=run_id(self._spec),
            snapshot=self._snapshot_step,
            quantization=self._spec.model.quantization,
            merges=self._adapter.merges,
            labels=list(self._base.inputs.labels or ()) or None,
        )
        (folder / RECORD).write_text(record.to_json(indent=2) + "\n")
        self._base.save_preprocessing(folder)

    def write_merged(self, folder: Path) -> None:
        """This uses the model up."""
        named = [getattr(torch, name) for name in (self._spec.export.dtype, self._spec.model.dtype) if name != "auto"]
        dtype = named[0] if named else self._base.config.dtype or self._model.dtype
        self._adapter.round_as_trained(self._model, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        self._adapter.merge_into(self._model, dtype)
        roles = [f"{role}_id" for role in self._spec.model.special_tokens]
        self._model.config.get_text_config().update({role: getattr(self._base.tokenizer, role) for role in roles})
        self._base.save(folder, self._model)
        write_card(folder, self._spec, self._base, self._step)
