"""Finds the columns of a row that needs only a prompt."""

from contextlib import suppress
from dataclasses import replace

from kubetune_api.errors import InputError
from kubetune_trainer.data.formats.columns import ColumnMap, Header, find_sft_columns

_REPLY = "completion"


def find_prompt(header: Header) -> ColumnMap:
    """Find the columns as `find_sft_columns` does. The completion may be absent, unless the job names its column."""
    try:
        return find_sft_columns(header)
    except InputError:
        if not header.wanted.completion:
            with suppress(InputError):
                return replace(find_sft_columns(replace(header, names=(*header.names, _REPLY))), replies=())
        raise
