"""Checks of a new run that take seconds, whatever the size of its model and its data."""

import shutil
from dataclasses import replace

import torch

from kubetune_api.errors import InputError, KubetuneError
from kubetune_api.extras import require_extra
from kubetune_api.manifest import Manifest
from kubetune_api.spec.data import SPLITS
from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.adapters.stored import StoredAdapter
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.readers.sources import Cursor, PinnedSource
from kubetune_trainer.data.rows import Rows
from kubetune_trainer.data.sampling.splits import sources_of
from kubetune_trainer.data.sampling.stream import Stream
from kubetune_trainer.inputs.hub import hub_errors
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.weights.balancing import refuse_idle_router_settings
from kubetune_trainer.model.weights.tensors import read_tensors
from kubetune_trainer.parallel.zero_config import zero_config
from kubetune_trainer.runtime.bnb import require_bitsandbytes
from kubetune_trainer.scoring.replies import ReplyReader
from kubetune_trainer.scoring.scorers import Scorers, scorers_by_field
from kubetune_trainer.tasks import TASKS


def check_runtime(manifest: Manifest) -> None:
    """Refuse settings that need a package, a compiler or a file that is not here."""
    spec = manifest.spec
    if spec.runtime.strategy == "deepspeed":
        require_extra("deepspeed", "runtime.strategy: deepspeed")
        zero_config(manifest)
    if (
        any(model and model.quantization != "none" for model in (spec.model, spec.teacher))
        or spec.training.optimizer == "adamw8bit"
    ):
        require_bitsandbytes()
    if spec.runtime.compile is True and not shutil.which("g++"):
        raise InputError("runtime.compile needs a C++ compiler, and there is no g++ here")


def check_model(base: ModelSource) -> None:
    """Refuse weights that cannot be had, and a config or an adapter that does not suit the model."""
    spec = base.manifest.spec.model
    refuse_idle_router_settings(spec, base.config)
    if base.prequantized and not spec.from_scratch:
        base.prequantized.require_library()
    for files in TASKS[base.manifest.spec.task].weight_files(base):
        files.check()
    if spec.weights:
        with hub_errors("model.weights"):
            read_tensors(base.manifest.locate(spec.weights))
    if stored := StoredAdapter.named_by(base):
        stored.require_architecture(base.config)


def check_trained_layers(base: ModelSource) -> None:
    """Choose what trains on the meta device, which refuses a name that matches nothing."""
    TrainableParams(base.on_meta_device(), base, None, torch.device("meta"), torch.float32)


def check_first_rows(base: ModelSource, encoder: Encoder) -> None:
    """Read the first row of every source, so that a wrong column in the last is found before the first is tokenised."""
    for source in (source for split in SPLITS for source in sources_of(base.manifest, base.inputs, split)):
        # A dataset on the Hub is streamed for this, where it can be, since loading it downloads it whole.
        if not source.source.dataset or _has_a_row(source := replace(source, streamed=True)):
            next(encoder.reader.examples(source), None)


def check_rewards(base: ModelSource, train: Rows | Stream) -> None:
    """Load the rewards, and refuse a training row that they could not score. A stream's rows meet them as they come."""
    if not (rewards := scorers_by_field(base.manifest.spec, with_metrics=False)):
        return
    scorers = Scorers(base.manifest, rewards, ReplyReader(base.tokenizer, base.template))
    if isinstance(train, Rows) and any(reward.compares for reward in rewards.values()):
        scorers.check(train.read(index).origin for index in range(len(train)))


def _has_a_row(source: PinnedSource) -> bool:
    try:
        return next(source.records(lambda _: None, Cursor()), None) is not None
    except KubetuneError:
        return False
