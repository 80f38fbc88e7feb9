"""The rows to train on, and how they become tokens."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from kubetune_api.base import Count, Function, Location, Name, Rule, Section, refuse_nulls

DEFAULT_MAX_LENGTH = 2048
SPLITS = ("train", "validation", "test")
_PATHS = ("path", "source", "target")
_CREDENTIALS = "^..://[^/]*[:@]"  # A longer pattern is over the API server's budget for the cost of a rule.


class Columns(Section):
    prompt: Name | None = None
    """The column that holds the prompt."""
    completion: Name | None = None
    """The column that holds the text to learn."""
    messages: Name | None = None
    """The column that holds a conversation: a list of role and content."""
    text: Name | None = None
    """The column that holds a document, or the text to classify."""
    chosen: Name | None = None
    """The column that holds the better reply, for dpo."""
    rejected: Name | None = None
    """The column that holds the worse reply, for dpo."""
    label: Name | None = None
    """The column that holds the class, for classify."""
    forget: Name | None = None
    """The column that is true for rows to forget and false for rows to retain, for ga and npo."""
    image: Name | None = None
    """The column that holds an image or a list of them: paths from the data file's folder, or embedded."""

    rules = (
        Rule(
            "messages",
            "give either messages, or prompt and completion",
            "!has(self.messages) || !has(self.prompt) && !has(self.completion)",
            lambda c: not (c.messages and (c.prompt or c.completion)),
        ),
        Rule(
            "text",
            "give either text, or the columns of a conversation",
            "!has(self.text) || !has(self.messages) && !has(self.prompt) && !has(self.completion)",
            lambda c: not (c.text and (c.messages or c.prompt or c.completion)),
        ),
    )


class Source(Section):
    path: Location | None = None
    """A JSONL, JSON, CSV, TSV, xlsx, Parquet or text file, a glob of such files, or a save_to_disk folder. It may be
    an s3://, gs:// or az:// URL."""
    dataset: Name | None = None
    """The id of a dataset on the Hub."""
    subset: Name | None = None
    """The Hub dataset's configuration."""
    split: Name = "train"
    """The Hub dataset's split."""
    revision: Name = "main"
    """The Hub dataset's branch, tag or commit. It is pinned to a commit at the first start."""
    source: Location | None = None
    """A text file with a prompt on each line."""
    target: Location | None = None
    """A text file with the completion of each line of source."""
    documents: Literal["paragraphs", "lines", "files"] = "paragraphs"
    """What a row of a text file is. Blank lines separate paragraphs."""
    encoding: Name = "utf-8"
    """The encoding of JSON, CSV, TSV and text files: any Python codec, such as cp1252 or utf-16."""
    sheet: Name | None = None
    """The name of the sheet to read in an .xlsx file. Default: the only one that is not empty."""
    ratio: Annotated[float, Field(gt=0, le=1000)] = 1
    """How many times over this source enters the training mix: 0.5 is half of its rows."""
    max_rows: Count | None = None
    """Read only the first rows."""
    columns: Columns | None = None
    """This source's columns, in place of data.columns."""

    rules = (
        Rule(
            "path",
            "give exactly one of path, dataset, and source with target",
            "(has(self.path) ? 1 : 0) + (has(self.dataset) ? 1 : 0) + (has(self.source) ? 1 : 0) == 1"
            " && has(self.source) == has(self.target)",
            lambda s: sum(map(bool, (s.path, s.dataset, s.source))) == 1 and bool(s.source) == bool(s.target),
        ),
        Rule(
            "dataset",
            "subset, split and revision apply only to a Hub dataset",
            "has(self.dataset) || !has(self.subset) && self.split == 'train' && self.revision == 'main'",
            lambda s: s.dataset or (s.subset, s.split, s.revision) == (None, "train", "main"),
        ),
        Rule(
            "columns",
            "the files source and target have no columns",
            "!has(self.source) || !has(self.columns)",
            lambda s: not (s.source and s.columns),
        ),
        Rule(
            "documents",
            "documents applies only to a path of text files",
            "has(self.path) || self.documents == 'paragraphs'",
            lambda s: s.path or s.documents == "paragraphs",
        ),
        Rule(
            "encoding",
            "encoding applies only to files, not to a Hub dataset",
            "!has(self.dataset) || self.encoding == 'utf-8'",
            lambda s: not s.dataset or s.encoding == "utf-8",
        ),
        Rule(
            "sheet",
            "sheet applies only to a path of .xlsx files",
            "has(self.path) || !has(self.sheet)",
            lambda s: s.path or not s.sheet,
        ),
        Rule(
            "path",
            "a URL may not hold credentials: set the AWS_, GOOGLE_ or AZURE_ variables",
            " && ".join(f"!(has(self.{key}) && self.{key}.matches('{_CREDENTIALS}'))" for key in _PATHS),
            lambda s: not any(re.match(_CREDENTIALS, path) for path in s.paths),
        ),
    )

    @field_validator("encoding")
    @classmethod
    def _require_a_codec(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise ValueError("this is no text encoding that Python knows, such as cp1252 or utf-16") from None
        return encoding

    @property
    def paths(self) -> list[str]:
        return [path for key in _PATHS if (path := getattr(self, key))]


Sources = Annotated[list[Source], Field(max_length=256)]
Share = Annotated[float, Field(ge=0, lt=1)]


class DataSpec(Section):
    train: Annotated[list[Source], Field(min_length=1, max_length=256)]
    """The sources to train on."""
    validation: Sources = []
    """The sources to evaluate on while training."""
    validation_fraction: Share = 0
    """The share of the training rows to hold out for validation, drawn from the seed."""
    test: Sources = []
    """The sources to evaluate the exported model on, once, at the end."""
    test_fraction: Share = 0
    """The share of the validation rows to hold out for the test, drawn from the seed."""
    version: Name | None = None
    """Any text. Changing it starts a new run, on whatever the paths hold by then."""
    transform: Function | None = None
    """FILE.py:FUNCTION. It is given each row of each source as a dict, and returns a dict, or None to drop the row."""
    columns: Columns = Columns()
    """Which columns to read. Default: found by name."""
    template: Literal["auto", "chat", "chatml", "plain", "alpaca"] = "auto"
    """How a row is laid out. auto is chat where there is a chat template, else plain. chatml is a chat template for
    any model, with system text, tools and reasoning."""
    chat_template: Location | None = None
    """A Jinja file to use as the chat template. The export carries it. Default: the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """Variables for the chat template, such as {enable_thinking: false}. The export has them as its defaults."""
    instruction: Annotated[str, Field(min_length=1, max_length=65536)] | None = None
    """Text to put before every prompt. A blank line follows it, unless it ends in white space."""
    instruction_file: Location | None = None
    """A file with an instruction on each line. Each row draws one in each epoch; evaluation takes the first."""
    train_on_prompt: bool = False
    """Train on every token of a row, not only on the completion."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] = DEFAULT_MAX_LENGTH
    """Longer rows are cut; for pretrain, the length of a block. The default gives way to the model's limit where that
    is lower."""
    shuffle: bool = True
    """Draw a new order of rows for each epoch."""
    streaming: bool = False
    """Read the training rows as they are needed, with no cache. It needs training.maxSteps."""
    shuffle_buffer: Count = 5000
    """How many streamed rows are held and shuffled together."""

    _refuse_nulls = field_validator("chat_template_kwargs")(refuse_nulls)

    rules = (
        Rule(
            "chatTemplate",
            "chatTemplate takes the place of the tokenizer's chat template, so template must be auto or chat",
            "!has(self.chatTemplate) || self.template in ['auto', 'chat']",
            lambda d: not d.chat_template or d.template in ("auto", "chat"),
        ),
        Rule(
            "validationFraction",
            "give either validation or validationFraction",
            "size(self.validation) == 0 || self.validationFraction == 0.0",
            lambda d: not (d.validation and d.validation_fraction),
        ),
        Rule(
            "testFraction",
            "testFraction is a share of the validation rows: it needs those, and takes the place of test",
            "self.testFraction == 0.0"
            " || size(self.test) == 0 && (size(self.validation) > 0 || self.validationFraction > 0.0)",
            lambda d: not d.test_fraction or (not d.test and d.has_validation),
        ),
        Rule(
            "validation",
            "ratio applies only to train: evaluation counts each row once",
            "self.validation.all(s, s.ratio == 1.0) && self.test.all(s, s.ratio == 1.0)",
            lambda d: all(source.ratio == 1 for source in (*d.validation, *d.test)),
        ),
        Rule(
            "instructionFile",
            "give either instruction or instructionFile",
            "!has(self.instruction) || !has(self.instructionFile)",
            lambda d: not (d.instruction and d.instruction_file),
        ),
        Rule(
            "streaming",
            "a stream has no known length to take validationFraction of: list sources under validation",
            "!self.streaming || self.validationFraction == 0.0",
            lambda d: not (d.streaming and d.validation_fraction),
        ),
        Rule(
            "shuffleBuffer",
            "shuffleBuffer applies only with streaming and shuffle",
            "self.shuffleBuffer == 5000 || self.streaming && self.shuffle",
            lambda d: d.shuffle_buffer == 5000 or (d.streaming and d.shuffle),
        ),
    )

    @property
    def has_validation(self) -> bool:
        return bool(self.validation or self.validation_fraction)

    @property
    def all_columns(self) -> list[Columns]:
        sources = (*self.train, *self.validation, *self.test)
        return [self.columns, *(source.columns for source in sources if source.columns)]
