"""A row once its columns are read, and before it is tokenised."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from kubetune_api.errors import InputError
from kubetune_trainer.data.cells import as_boolean, as_integers, as_label, as_list, as_text
from kubetune_trainer.data.columns import Finder, Found, Header
from kubetune_trainer.data.conversation import IMAGE, Conversation, to_conversations
from kubetune_trainer.data.files import MAX_ROW_CHARACTERS, TOO_LONG
from kubetune_trainer.data.images import Image, find_image
from kubetune_trainer.data.rows import FORGET, RETAIN, UNTRAINED
from kubetune_trainer.data.sources import Cursor, PinnedSource, Record


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]


Content = Conversation | Tokens | str


@dataclass(frozen=True)
class Example:
    where: str
    contents: list[Content]
    """One, or the chosen and the rejected one. Plain text is a document."""
    group: str = ""
    """Its class, or whether it is to be forgotten."""
    images: tuple[Image, ...] = ()

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        return sum(map(_length, self.contents)) + sum(len(image.content) for image in self.images)


@dataclass(frozen=True)
class Reader:
    find: Finder
    details_heading: str
    takes_images: bool
    could_take_images: bool
    """The model has an image encoder, but was loaded without it."""

    def examples(self, source: PinnedSource, start: Cursor = Cursor()) -> Iterator[tuple[Cursor, Example]]:  # noqa: B008
        columns, grouped = source.columns, None
        find = lru_cache(256)(lambda names: self.find(Header(names, columns)))
        for record in source.records(find, start):
            with blaming(record.where):
                if not isinstance(row := record.value, dict):
                    raise InputError("a row must be an object with named fields")
                found = find(tuple(name for name in row if name != "messages" or row[name] is not None))
                example = self._example(record, found, source)
                if max(map(_length, example.contents)) > MAX_ROW_CHARACTERS:
                    raise InputError(TOO_LONG)
                if grouped == (not example.group):
                    raise InputError("either every row of a source has a forget column, or none has")
            grouped = bool(example.group)
            yield record.cursor, example

    def _example(self, record: Record, found: Found, source: PinnedSource) -> Example:
        row, group = record.value, ""
        if found.label:
            group = as_label(row[found.label], found.label)
        if found.forget:
            group = FORGET if as_boolean(row[found.forget], found.forget) else RETAIN
        if found.text:
            if self.takes_images and found.image and _listed(row[found.image]):
                raise InputError(f"a row with an image needs a prompt and a completion, not only {found.text!r}")
            return Example(record.where, [as_text(row[found.text], found.text)], group)
        if found.input_ids:
            return Example(record.where, [_tokens(row, found.input_ids, labelled=not found.label)], group)
        if found.label and found.prompt:
            message = {"role": "user", "content": as_text(row[found.prompt], found.prompt)}
            return Example(record.where, [Conversation([message])], group)
        conversations = to_conversations(row, found, self.details_heading)
        conversations, given = self._with_places(conversations, _listed(row[found.image]) if found.image else [])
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
            if any(IMAGE in m["content"] and "images" in m for c in conversations for m in c.messages):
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


@contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _length(content: Content) -> int:
    if isinstance(content, Conversation):
        return sum(len(message["content"]) for message in content.messages)
    return len(content.input_ids if isinstance(content, Tokens) else content)


def _listed(cell: object) -> list[Any]:
    if isinstance(cell, list) or (isinstance(cell, str) and cell.startswith(('["', "[]"))):
        return [value for value in as_list(cell, "image") if value]
    return [cell] if cell else []


def _tokens(row: dict[str, Any], column: str, labelled: bool) -> Tokens:
    ids = as_integers(row[column], column)
    labels = as_integers(row["labels"], "labels") if labelled and row.get("labels") is not None else ids
    mask = row.get("attention_mask")
    attended = [1] * len(ids) if mask is None else as_integers(mask, "attention_mask")
    if not len(ids) == len(labels) == len(attended):
        raise InputError(f"{column}, labels and attention_mask must have the same length")
    if min(ids, default=-1) < 0 or any(label < 0 for label in set(labels) - {UNTRAINED}):
        raise InputError(f"{column} must hold token ids, and labels may also hold {UNTRAINED}")
    if not all(attended):
        ids, labels = (
            [value for value, real in zip(values, attended, strict=True) if real] for values in (ids, labels)
        )
    return Tokens(ids, labels)
