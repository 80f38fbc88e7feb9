"""Turns raw rows into examples: their columns are interpreted, and they are not yet tokenised."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from typing import Any

from kubetune_api.errors import InputError
from kubetune_api.spec.data import Columns
from kubetune_trainer.data.formats.cells import (
    as_boolean,
    as_integers,
    as_label,
    as_list,
    as_object,
    as_text,
    with_location,
)
from kubetune_trainer.data.formats.columns import DESIRABLE, UNDESIRABLE, ColumnFinder, ColumnMap, Header
from kubetune_trainer.data.formats.conversation import Conversation, ConversationReader
from kubetune_trainer.data.formats.messages import IMAGE, USUAL_KEYS, reasoning_of
from kubetune_trainer.data.formats.train_flags import row_is_trained
from kubetune_trainer.data.images import Image, find_image
from kubetune_trainer.data.readers.sources import Cursor, PinnedSource, RawRow
from kubetune_trainer.data.readers.text_files import MAX_ROW_CHARACTERS, TOO_LONG
from kubetune_trainer.data.readers.transform import transformed
from kubetune_trainer.data.readers.values import Unreadable
from kubetune_trainer.data.rows import FORGET, IGNORE_INDEX, RETAIN
from kubetune_trainer.data.templates import Template
from kubetune_trainer.runtime.heartbeat import tick

log = logging.getLogger(__name__)

_MOST_NAMED = 20


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]

    @property
    def prompt_length(self) -> int:
        """The tokens before the first that is trained."""
        return next((at for at, label in enumerate(self.labels) if label != IGNORE_INDEX), 0)


@dataclass(frozen=True)
class Segments:
    """Texts that follow each other with no template, and whether each is trained."""

    texts: list[str]
    trained: list[bool]


Content = Conversation | Tokens | Segments | str


@dataclass(frozen=True)
class Example:
    where: str
    contents: list[Content]
    """One, or the chosen and the rejected one. Plain text is a document. A row marked not to be trained has none."""
    group: str = ""
    """Its class, or whether it is desirable, or whether it is to be forgotten."""
    images: tuple[Image, ...] = ()
    unread: tuple[str, ...] = ()
    """The row's columns, and its messages' keys, that nothing reads."""
    row: dict[str, Any] | None = None
    """The row itself, where it is kept for a scorer."""

    @property
    def size(self) -> int:
        """Its approximate size in bytes."""
        return sum(map(_length, self.contents)) + sum(len(image.content) for image in self.images)


@dataclass(frozen=True)
class Reader:
    """Reads the examples of a source."""

    find: ColumnFinder
    conversations: ConversationReader
    takes_images: bool
    could_take_images: bool
    """The model has an image encoder, but was loaded without it."""
    forgets_by_default: bool
    template: Template

    def examples(
        self,
        source: PinnedSource,
        start: Cursor = Cursor(),  # noqa: B008
        keep_rows: bool = False,
        on_filtered: Callable[[int], None] = lambda _: None,
    ) -> Iterator[tuple[Cursor, Example]]:
        """Yield the examples. `on_filtered` is given the number of each row that data.transform drops."""
        for record, example in self.read(source, start, keep_rows):
            if example:
                yield record.cursor, example
            else:
                on_filtered(record.cursor.row)
                tick()

    def read(self, source: PinnedSource, start: Cursor, keep_rows: bool) -> Iterator[tuple[RawRow, Example | None]]:
        """Yield each row as it stands in the source, with its example unless data.transform drops it."""
        columns, grouped = source.columns, None
        find = lru_cache(256)(lambda names: self.find(Header(names, columns)))
        for record in source.records(find, start):
            if not isinstance(record.value, dict):
                raise InputError(f"{record.where}: a row must be an object with named fields")
            if (given := transformed(source.transform, record) if source.transform else record.value) is None:
                yield record, None
                continue
            with with_location(f"{record.where}, after data.transform" if source.transform else record.where):
                row = _flattened(given)
                found = self._meant(row, find(tuple(row)), columns)
                example = self._example(replace(record, value=row), found, source)
                if max(map(_length, example.contents)) > MAX_ROW_CHARACTERS:
                    raise InputError(TOO_LONG)
                if grouped == (not example.group):
                    raise InputError("either every row of a source has a forget column, or none has")
            grouped = bool(example.group)
            contents = example.contents if self._is_trained(example, row, found) else []
            unread = self._unread(example, row, found) if self.conversations.needs_replies else ()  # Scorers read any.
            yield record, replace(example, contents=contents, unread=unread, row=given if keep_rows else None)

    def _unread(self, example: Example, row: dict[str, Any], found: ColumnMap) -> tuple[str, ...]:
        read = found.names - {found.tools} if self.template.ignores_tools else found.names
        conversations = (content for content in example.contents if isinstance(content, Conversation))
        messages = (message for conversation in conversations for message in conversation.messages)
        keys = {key for m in messages if m["role"] != "tool" for key in m.keys() - USUAL_KEYS}
        columns = [name for name in row if name not in read and row[name] not in (None, "", [])]
        return (*columns, *(f"messages[].{key}" for key in sorted(keys) if self.template.ignores_key(key)))

    def _meant(self, row: dict[str, Any], found: ColumnMap, columns: Columns) -> ColumnMap:
        """Drop each column whose value shows that its name means something else here."""
        if column := next((column for column in found.unsupported if row[column]), None):
            raise InputError(f"the row has {column!r}, which are not supported")
        if cell := next((cell for name, cell in row.items() if type(cell) is Unreadable and name in found.names), None):
            raise InputError(cell.reason)
        if found.unread_instruction and row[found.unread_instruction] not in (None, "", row[found.prompt or ""]):
            raise InputError(
                f"both {found.prompt!r} and {found.unread_instruction!r} could hold the prompt. Name one in "
                f"data.columns.prompt, or rename {found.prompt!r} to 'input', which then follows the instruction"
            )
        named = bool(columns.completion or columns.messages or columns.chosen)
        if found.is_pair and not (found.prompt or found.messages or named):
            _refuse_a_likely_prompt(row, found)
        train_flags = tuple(name for name in found.train_flags if row_is_trained(name, row[name], named) is not None)
        meant = replace(found, train_flags=train_flags) if train_flags != found.train_flags else found
        if found.tools and not _is_structured(row[found.tools]):
            meant = replace(meant, tools=None)
        if found.history and not _is_structured(row[found.history]):
            meant = replace(meant, history=None)
        if found.image and not (self.takes_images or self.could_take_images or IMAGE in str(row)):
            meant = replace(meant, image=None)
        return meant

    def _is_trained(self, example: Example, row: dict[str, Any], found: ColumnMap) -> bool:
        """Return whether no flag excludes the row. One that is marked as bad may still be one to forget."""
        conversations = [content for content in example.contents if isinstance(content, Conversation)]
        if self.conversations.needs_replies and not found.label and not all(c.replies for c in conversations):
            return False
        is_forgotten = example.group == FORGET or (self.forgets_by_default and not example.group)
        return is_forgotten or all(row_is_trained(name, row[name], True) for name in found.train_flags)

    def _example(self, record: RawRow, found: ColumnMap, source: PinnedSource) -> Example:
        row, group = record.value, ""
        if found.label:
            group = as_label(row[found.label], found.label)
        if found.forget:
            group = FORGET if as_boolean(row[found.forget], found.forget) else RETAIN
        if found.desirable:
            group = DESIRABLE if as_boolean(row[found.desirable], found.desirable) else UNDESIRABLE
        if found.text:
            if self.takes_images and found.image and _listed(row[found.image]):
                raise InputError(f"a row with an image needs a prompt and a completion, not only {found.text!r}")
            return Example(record.where, [as_text(row[found.text], found.text)], group)
        if found.input_ids:
            return Example(record.where, [_tokens(row, found.input_ids, found.masks)], group)
        if found.segments:
            return Example(record.where, [_segments(row, found.segments)], group)
        if found.label and found.prompt:
            message = {"role": "user", "content": as_text(row[found.prompt], found.prompt)}
            return Example(record.where, [Conversation([message])], group)
        conversations = self.conversations.read(row, found)
        conversations, given = self._with_places(conversations, _listed(row[found.image]) if found.image else [])
        for conversation in conversations:
            _refuse_an_empty_prompt(conversation)
        images = tuple(find_image(value, record.folder, source.manifest) for value in given)
        return Example(record.where, list(conversations), group, images)

    def _with_places(
        self, conversations: list[Conversation], column: list[Any]
    ) -> tuple[list[Conversation], list[Any]]:
        """Give each image a place in the text. Those that have none go before the prompt."""
        parts = [image for message in conversations[0].messages for image in message.get("images", ())]
        if not self.takes_images:
            if self.could_take_images and (parts or column):
                raise InputError("the row has an image. To train this model with its images, set data.columns.image")
            if any(IMAGE in m["content"] and (column or "images" in m) for c in conversations for m in c.messages):
                raise InputError("the row has an image, which this model cannot take in this task")
            return conversations, []
        spare = iter(column)
        images = [*filter(None, (part or next(spare, None) for part in parts)), *spare]
        placed = []
        for conversation in conversations:
            messages = [{key: value for key, value in m.items() if key != "images"} for m in conversation.messages]
            conversation = replace(conversation, messages=messages)
            places = sum(message["content"].count(IMAGE) for message in messages)
            if places and places != len(images):
                raise InputError(f"the row has {len(images)} images, and its text has places for {places}")
            missing = IMAGE * (len(images) - places)
            placed.append(conversation.with_prompt(missing + conversation.prompt) if missing else conversation)
        return placed, images


def newly_unread(example: Example, known: list[str]) -> list[str]:
    """List an example's unread columns that are not yet `known`, as long as those are few enough to name."""
    return [name for name in example.unread if name not in known][: _MOST_NAMED - len(known)]


def log_unread(source: PinnedSource, columns: list[str]) -> None:
    if columns:
        log.info("%s: columns that are not read: %s", source.name, ", ".join(repr(name[:40]) for name in columns))


def _refuse_an_empty_prompt(conversation: Conversation) -> None:
    """Refuse a user's message with no text. An image has its placeholder by now, and so is enough."""
    prompts = [message["content"] for message in conversation.messages if message["role"] == "user"]
    for number, prompt in enumerate(prompts, 1):
        if not prompt.strip():
            raise InputError(f"the prompt of turn {number} is empty" if len(prompts) > 1 else "the prompt is empty")


def _refuse_a_likely_prompt(row: dict[str, Any], found: ColumnMap) -> None:
    """Refuse a pair of texts if a column of an unknown name may hold their prompt."""
    others = (name for name in row if name not in found.names and isinstance(row[name], str))
    if isinstance(row[found.replies[0]], str) and (name := next((n for n in others if " " in row[n]), None)):
        raise InputError(
            f"no column holds the prompt. If {name[:40]!r} does, set data.columns.prompt. "
            "If the prompt is what the two texts begin with, set data.columns.chosen and data.columns.rejected"
        )


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """Lift OpenAI's `input.messages` and `input.tools` to the top, and drop a null conversation."""
    if isinstance(inner := row.get("input"), dict) and "messages" in inner:
        row = {name: value for name, value in row.items() if name != "input"} | inner
    return {name: value for name, value in row.items() if name != "messages" or value is not None}


def _is_structured(cell: object) -> bool:
    return isinstance(cell, list | dict) or (isinstance(cell, str) and cell.lstrip().startswith(("[", "{")))


def _length(content: Content) -> int:
    if isinstance(content, Conversation):
        calls = sum(len(str(message["tool_calls"])) for message in content.messages if "tool_calls" in message)
        return calls + sum(len(message["content"]) + len(reasoning_of(message)) for message in content.messages)
    if isinstance(content, Segments):
        return sum(map(len, content.texts))
    return len(content.input_ids if isinstance(content, Tokens) else content)


def _listed(cell: object) -> list[Any]:
    if isinstance(cell, list) or (isinstance(cell, str) and cell.startswith(('["', "[]"))):
        return [value for value in as_list(cell, "image") if value]
    return [cell] if cell else []


def _tokens(row: dict[str, Any], column: str, masks: tuple[str, ...]) -> Tokens:
    ids = as_integers(row[column], column)
    given = {name: as_integers(row[name], name) for name in masks if row[name] is not None}
    if uneven := [name for name, values in given.items() if len(values) != len(ids)]:
        raise InputError(f"{column} and {uneven[0]} must have the same length")
    labels, attended = given.pop("labels", ids), given.pop("attention_mask", [1])
    if min(ids, default=-1) < 0 or any(label < 0 for label in set(labels) - {IGNORE_INDEX}):
        raise InputError(f"{column} must hold token ids, and labels may also hold {IGNORE_INDEX}")
    for mask in given.values():
        labels = [label if trained else IGNORE_INDEX for label, trained in zip(labels, mask, strict=True)]
    if not all(attended):
        ids, labels = (list(compress(values, attended)) for values in (ids, labels))
    return Tokens(ids, labels)


def _segments(row: dict[str, Any], column: str) -> Segments:
    segments = [as_object(segment, column) for segment in as_list(row[column], column)]
    texts = [as_text(segment.get("text"), "text") for segment in segments]
    return Segments(texts, [as_boolean(segment.get("label"), "label") for segment in segments])
