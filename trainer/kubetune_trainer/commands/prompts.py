"""Chooses how `generate` and `predict` tokenise what they give a model."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.spec.data import Columns
from kubetune_trainer.commands.models import Model
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.encoding.prompts import PromptEncoder
from kubetune_trainer.data.formats.columns import ColumnMap, Header, find_labelled, find_pair
from kubetune_trainer.data.formats.prompts import find_prompt
from kubetune_trainer.model.positions.rope_scaling import length_limit
from kubetune_trainer.tasks.classify import TextEncoder

_NO_LIMIT = 2**24


class _UnlabelledEncoder(TextEncoder):
    needs_replies = False


def prompt_encoder(model: Model, columns: list[Columns], is_limited: bool = False) -> Encoder:
    """Build an encoder of rows that need no reply and no label. It takes the first of `columns` that a row fits.

    A prompt may be as long as the model allows, unless it `is_limited` by data.maxLength. A classifier's text is cut
    there, as it was in training.
    """

    def find(header: Header) -> ColumnMap:
        attempts = [
            partial(finder, replace(header, wanted=wanted))
            for given in columns
            for wanted in (given, given.model_copy(update={"completion": None, "chosen": None, "rejected": None}))
            for finder in ([_find_text] if model.labels else [find_prompt, find_pair])
        ]
        for attempt in attempts:
            with suppress(InputError):
                return replace(attempt(), train_flags=())
        return attempts[0]()

    source = model.source
    if model.labels:
        return _UnlabelledEncoder(source, source.manifest, find)
    encoder = PromptEncoder(source, source.manifest, find)
    if not is_limited:
        encoder.max_length = length_limit(source.config.get_text_config()) or _NO_LIMIT
    return encoder


def likely_columns(settings: Manifest, are_given: bool) -> list[Columns]:
    """List the column names that a new file may have: those of the job's sources, and then the usual ones."""
    data = settings.spec.data
    if are_given:
        return [data.columns]
    named = [source.columns or data.columns for source in (*data.test, *data.validation, *data.train)]
    return list(dict.fromkeys([*named, Columns()]))


def _find_text(header: Header) -> ColumnMap:
    """Find a classifier's text. Any column will do for the label, which is not read."""
    wanted = header.wanted.model_copy(update={"label": next(iter(header.names), None)})
    return replace(find_labelled(replace(header, wanted=wanted)), label=None)
