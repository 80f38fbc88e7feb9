"""Turns a manifest into tokenised splits, and opens the base model that fits them."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.sampling.leakage import log_repeated_rows, refuse_shared_files
from kubetune_trainer.data.sampling.splits import Splits, load_splits
from kubetune_trainer.inputs import pinning
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.weights.untrained import untrained_tokens
from kubetune_trainer.runtime.world import World
from kubetune_trainer.tasks import TASKS

log = logging.getLogger(__name__)


class JobData(NamedTuple):
    base: ModelSource
    encoder: Encoder
    splits: Splits


Check = Callable[[ModelSource, Encoder], None]


def read_data(manifest: Manifest, inputs: Inputs, before_tokenising: Check | None = None) -> JobData:
    """Open the base model's tokenizer, and tokenise the rows. No weight is loaded."""
    task = TASKS[manifest.spec.task]
    encoder = task.encoder(base := task.open_model(manifest, inputs))
    if before_tokenising:
        before_tokenising(base, encoder)
    return JobData(base, encoder, load_splits(manifest, inputs, encoder))


def read_job(manifest: Manifest, earlier: Inputs | None = None, before_tokenising: Check | None = None) -> JobData:
    """Pin a job's inputs and read its data in this process alone, with the checks for leakage that a new run gets."""
    inputs = pinning.pin(manifest, earlier)
    refuse_shared_files(manifest)
    data = read_data(manifest, inputs, before_tokenising)
    log_repeated_rows(manifest.spec, data.splits)
    return data


def with_labels(data: JobData, world: World) -> JobData:
    """Open a classifier's base again, with the labels that the rows have."""
    manifest, inputs = data.base.manifest, data.base.inputs
    task = TASKS[manifest.spec.task]
    if not (count := task.count_labels):
        return data
    labels = world.broadcast_from_rank0(lambda: count(manifest, inputs, data.encoder, data.splits), dict[str, int])
    return data._replace(base=task.open_model(manifest, inputs.model_copy(update={"labels": labels})))


def with_untrained_markers(base: ModelSource, splits: Splits, world: World) -> ModelSource:
    """Open the base again if the rows have markers that it never trained. A resumed run keeps that choice."""
    if not (tokens := world.broadcast_from_rank0(lambda: _untrained_markers(base, splits), list[int])):
        return base
    names = ", ".join(map(repr, base.tokenizer.convert_ids_to_tokens(tokens[:8])))
    if base.inputs.origin:  # Its tensors are those of the run that it continues.
        if not {*tokens} <= {*base.inputs.untrained_tokens}:
            log.warning(
                "The base never trained these markers, and a continued run cannot begin to train more: %s", names
            )
        return base
    log.info("The base never trained %d of the markers in the rows, so their embeddings train: %s", len(tokens), names)
    inputs = base.inputs.model_copy(update={"untrained_tokens": tokens})
    return TASKS[base.manifest.spec.task].open_model(base.manifest, inputs)


def _untrained_markers(base: ModelSource, splits: Splits) -> list[int]:
    spec = base.manifest.spec
    trains_all = spec.adapter_type == "none" and not spec.model.train
    if (
        spec.model.from_scratch
        or base.inputs.labels
        or ((trains_all or spec.adapter.train_embeddings) and not spec.model.freeze)
    ):
        return []
    images = [base.vision.token] if base.vision else []
    markers = {id_ for token, id_ in base.tokenizer.get_added_vocab().items() if token not in images}
    read, written = (ids & markers - set(base.new_ids) for ids in splits.token_ids())
    return untrained_tokens(base.load(), read, written) if read else []
