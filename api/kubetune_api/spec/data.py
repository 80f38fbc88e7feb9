"""The rows to train on, and how they become tokens."""

from typing import Annotated, Literal

from pydantic import Field

from kubetune_api.base import Count, Location, Name, Rule, Section

DEFAULT_MAX_LENGTH = 2048


class Columns(Section):
    prompt: Name | None = None
    """The column that holds the prompt."""
    completion: Name | None = None
    """The column that holds the text to learn."""
    messages: Name | None = None
    """The column that holds a conversation: a list of role and content."""

    rules = (
        Rule(
            "messages",
            "give either messages, or prompt and completion",
            "!has(self.messages) || !has(self.prompt) && !has(self.completion)",
            lambda c: not (c.messages and (c.prompt or c.completion)),
        ),
    )


class Source(Section):
    path: Location | None = None
    """A JSONL, JSON, CSV, TSV or Parquet file, a glob of such files, or a save_to_disk folder."""
    dataset: Name | None = None
    """The id of a dataset on the Hub."""
    subset: Name | None = None
    """The Hub dataset's configuration."""
    split: Name = "train"
    """The Hub dataset's split."""
    revision: Name = "main"
    """The Hub dataset's branch, tag or commit. It is pinned to a commit at the first start."""
    max_rows: Count | None = None
    """Read only the first rows."""
    columns: Columns | None = None
    """This source's columns, in place of data.columns."""

    rules = (
        Rule(
            "path",
            "give exactly one of path and dataset",
            "has(self.path) != has(self.dataset)",
            lambda s: (s.path is None) != (s.dataset is None),
        ),
        Rule(
            "dataset",
            "subset, split and revision apply only to a Hub dataset",
            "has(self.dataset) || !has(self.subset) && self.split == 'train' && self.revision == 'main'",
            lambda s: s.dataset or (s.subset, s.split, s.revision) == (None, "train", "main"),
        ),
    )


class DataSpec(Section):
    train: Annotated[list[Source], Field(min_length=1, max_length=256)]
    """The sources to train on."""
    validation: Annotated[list[Source], Field(max_length=256)] = []
    """The sources to measure the loss on."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of the training rows to hold out for validation, drawn from the seed."""
    columns: Columns = Columns()
    """Which columns to read. Default: found by name."""
    template: Literal["auto", "chat", "plain", "alpaca"] = "auto"
    """How a row is laid out. auto is chat where the tokenizer has a chat template, else plain."""
    train_on_prompt: bool = False
    """Train on every token of a row, not only on the completion."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] = DEFAULT_MAX_LENGTH
    """Longer rows are cut. The default gives way to the model's limit where that is lower."""
    shuffle: bool = True
    """Draw a new order of rows for each epoch."""

    rules = (
        Rule(
            "validationFraction",
            "give either validation or validationFraction",
            "size(self.validation) == 0 || self.validationFraction == 0.0",
            lambda d: not (d.validation and d.validation_fraction),
        ),
    )

    @property
    def has_validation(self) -> bool:
        return bool(self.validation or self.validation_fraction)
