"""Writes one checkpoint as an adapter, or as a merged model."""

from pathlib import Path

import torch
from torch import Tensor

from kubetune_api.records import AdapterRecord
from kubetune_api.runid import run_id
from kubetune_trainer.adapters import Adapter
from kubetune_trainer.adapters.stored import RECORD
from kubetune_trainer.export.card import write_card
from kubetune_trainer.export.peft_format import write_peft_adapter
from kubetune_trainer.model.base import Base
from kubetune_trainer.storage.pieces import WEIGHTS, Pieces
from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.storage.seal import snapshot_under


class Export:
    def __init__(self, base: Base, directory: RunDirectory, step: int) -> None:
        self._spec, self._base, self._directory, self._step = base.manifest.spec, base, directory, step
        self._snapshot_step = snapshot = snapshot_under(directory, step)
        self._snapshot = None if snapshot is None else directory.snapshot(snapshot)
        self._model = base.load(self._snapshot)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._adapter = Adapter(self._model, base, snapshot, device, torch.float32)
        self._trained = Pieces.read(directory.checkpoint(step), WEIGHTS)
        self._adapter.load(self._trained.like)

    def write_adapter(self, folder: Path) -> None:
        folder.mkdir()
        for name, weight in self._adapter.carried.items():
            weight.data = self._trained.like(name, weight).clone()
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
        dtype = self._base.export_dtype(self._model.dtype)
        roles = [f"{role}_id" for role in self._spec.model.special_tokens]
        self._model.config.get_text_config().update({role: getattr(self._base.tokenizer, role) for role in roles})
        self._base.save(folder, self._model, self._final, dtype)
        write_card(folder, self._base, self._step, self._directory.metrics())

    def _final(self, name: str, stored: Tensor) -> Tensor:
        if name in self._adapter.carried:
            return self._trained.like(name, stored)
        return self._adapter.merged(name, stored, self._adapter.quantized)
