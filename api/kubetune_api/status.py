"""The status of a FineTuneJob."""

from kubetune_api.base import Record


class Status(Record):
    observed_generation: int = -1
    """The generation of the spec that this status describes."""
