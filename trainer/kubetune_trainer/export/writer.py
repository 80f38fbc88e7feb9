"""Writes one checkpoint as an adapter, or as a merged model."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from kubetune_api.records import AdapterRecord
from kubetune_api.runid import run_id
from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.adapters.stored import ADAPTER_RECORD
from kubetune_trainer.export.card import write_card
from kubetune_trainer.export.ollama import write_modelfile
from kubetune_trainer.export.peft_format import write_peft_adapter
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.weights.config import generating_class, takes_images
from kubetune_trainer.model.weights.experts import expert_stacks
from kubetune_trainer.model.weights.rounding import round_stochastically
from kubetune_trainer.storage.exports import list_files
from kubetune_trainer.storage.metadata import snapshot_step_of
from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.storage.sharded_state import WEIGHTS, ShardedStateDict


class Export:
    def __init__(self, base: ModelSource, directory: RunDirectory, step: int) -> None:
        self._spec, self._base, self._directory, self._step = base.manifest.spec, base, directory, step
        self._snapshot_step = snapshot = snapshot_step_of(directory, step)
        self._snapshot = None if snapshot is None else directory.snapshot(snapshot)
        self._model = base.load(self._snapshot)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._adapter = TrainableParams(self._model, base, snapshot, device, torch.float32)
        self._trained = ShardedStateDict.read(directory.checkpoint(step), WEIGHTS)
        self._adapter.load(self._trained.like)
        self._dtype = base.export_dtype(self._model.dtype)

    def write_adapter(self, folder: Path) -> None:
        folder.mkdir()
        for name, weight in self._adapter.fully_trained.items():
            weight.data = self._trained.like(name, weight).clone()
        base = (str(self._snapshot), None) if self._snapshot else (self._base.location, self._base.inputs.model_commit)
        write_peft_adapter(
            folder, self._model, self._served_on_meta_device(), self._adapter, self._base.peft_task, *base
        )
        has_experts = self._base.inputs.reaches_experts and bool(expert_stacks(self._model))
        record = AdapterRecord(
            type=self._spec.adapter_type,
            run_id=run_id(self._spec),
            snapshot=self._snapshot_step,
            quantization=self._spec.model.quantization,
            quantized_experts=has_experts and self._spec.model.quantization != "none",
            merges=self._adapter.merges,
            labels=list(self._base.inputs.labels or ()) or None,
            model_type=self._model.config.get_text_config().model_type,
        )
        (folder / ADAPTER_RECORD).write_text(record.to_json(indent=2) + "\n")
        self._base.save_preprocessing(folder)
        list_files(folder, record.run_id, self._step, None)

    def write_merged(self, folder: Path) -> None:
        """Write the merged model. This consumes the loaded weights, so call it last."""
        roles = [f"{role}_id" for role in self._spec.model.special_tokens]
        self._model.config.get_text_config().update({role: getattr(self._base.tokenizer, role) for role in roles})
        self._base.save(folder, self._model, self._final, self._dtype)
        write_modelfile(folder, self._base)
        write_card(folder, self._base, self._step, self._directory.metrics())
        finished = self._directory.require_record().finished
        scorers = finished.scorers if finished and finished.step == self._step else None
        list_files(folder, run_id(self._spec), self._step, self._spec.export.dtype, scorers or None)

    def _served_on_meta_device(self) -> Any:
        """Build the adapter's base with no weights, as the class that its config names."""
        if not self._base.could_take_images or takes_images(self._model.config):
            return self._model
        config = AutoConfig.from_pretrained(self._snapshot) if self._snapshot else copy.deepcopy(self._base.config)
        with torch.device("meta"):
            return generating_class(config).from_config(config)

    def _final(self, name: str, stored: Tensor) -> Tensor:
        """Return a weight's exported value: merged, and rounded to the export's dtype."""
        if not stored.is_floating_point():
            return stored
        original = self._in_a_type_of_its_own(name)
        dtype = self._dtype if original is None else original.dtype
        if name in self._adapter.fully_trained:
            weight = self._trained.like(name, stored)
        else:
            weight = self._adapter.merged(name, stored, self._adapter.quantized)
        if self._adapter.changes(name):
            return round_stochastically(weight, dtype, name)
        is_untouched = original is not None and torch.equal(original.to(self._dtype), weight.to(self._dtype))
        return original if original is not None and is_untouched else weight.to(dtype)

    def _in_a_type_of_its_own(self, name: str) -> Tensor | None:
        """Return a tensor that the base stores in another dtype than the rest, such as a float32 decay."""
        files = None if self._base.named_export_dtype else self._base.stored_files
        original = files.tensor(name) if files else None
        return original if original is not None and original.dtype != self._dtype else None
