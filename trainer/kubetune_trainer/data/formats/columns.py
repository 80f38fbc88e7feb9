"""Finds the columns that hold a row's parts."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cached_property

from kubetune_api.errors import InputError
from kubetune_api.spec.data import Columns
from kubetune_trainer.data.formats.train_flags import ROW_FLAGS

_CONVERSATION = ("messages", "conversations")
_PROMPT, _COMPLETION = ("prompt", "instruction", "input"), ("completion", "output")
_CHOSEN = ("chosen", "preferred_output", "chosen_messages", "chosen_response")
_REJECTED = ("rejected", "non_preferred_output", "rejected_messages", "rejected_response")
_TOKEN_MASKS = ("labels", "attention_mask", "completion_mask", "assistant_masks")

DESIRABLE, UNDESIRABLE = "desirable", "undesirable"
"""The groups of the rows whose `desirable` column is true, and false."""


@dataclass(frozen=True)
class ColumnMap:
    """The column of each part that a row has."""

    messages: str | None = None
    prompt: str | None = None
    details: str | None = None
    """The `input` that goes with an `instruction`."""
    unread_instruction: str | None = None
    """An `instruction` beside a `prompt`, where the job has not said which to read."""
    replies: tuple[str, ...] = ()
    """The completion, or the chosen and the rejected one. A pair may also be a list in one column."""
    is_pair: bool = False
    system: str | None = None
    history: str | None = None
    tools: str | None = None
    variables: str | None = None
    """For the chat template."""
    text: str | None = None
    segments: str | None = None
    input_ids: str | None = None
    masks: tuple[str, ...] = ()
    """Those that go with `input_ids`."""
    label: str | None = None
    forget: str | None = None
    desirable: str | None = None
    """Whether the reply is a good one or a bad one."""
    image: str | None = None
    train_flags: tuple[str, ...] = ()
    """Those that may say that the row is not to be trained."""
    unsupported: tuple[str, ...] = ()
    """Those that no model here can take, and without which the row would mean something else."""

    @cached_property
    def names(self) -> set[str]:
        values = (name for value in astuple(self) for name in (value if isinstance(value, tuple) else [value]))
        return {name for name in values if isinstance(name, str)}


@dataclass(frozen=True)
class Header:
    """A row's column names. Case and surrounding spaces do not matter."""

    names: tuple[str, ...]
    wanted: Columns

    def find(self, *names: str) -> str | None:
        for name in names:
            matches = [column for column in self.names if column == name] or [
                column for column in self.names if _plain(column) == _plain(name)
            ]
            if len(matches) > 1:
                raise InputError(f"there are {len(matches)} columns named {name}")
            if matches:
                return matches[0]
        return None

    def find_all(self, *names: str) -> tuple[str, ...]:
        return tuple(filter(None, map(self.find, names)))

    def need(self, role: str, *usual: str, example: str = "{prompt: question, completion: answer}") -> str:
        """Return the column that the job names for a role, else one of the usual ones, or raise."""
        named = getattr(self.wanted, role)
        if column := self.find(named) if named else self.find(*usual):
            return column
        present = ", ".join(repr(column[:40]) for column in self.names[:20]) or "none"
        if named:
            raise InputError(f"there is no column {named!r} (columns.{role}). The columns are {present}")
        raise InputError(f"no column holds the {role}. The columns are {present}; set data.columns, such as {example}")


ColumnFinder = Callable[[Header], ColumnMap]


def find_sft_columns(header: Header) -> ColumnMap:
    """Find the first that the row has: a conversation, a prompt and completion, token ids, segments, or a document."""
    wanted = header.wanted
    if wanted.text:
        return _document(header, header.need("text"))
    if wanted.messages or (not wanted.prompt and not wanted.completion and header.find(*_CONVERSATION)):
        return _in_context(header, ColumnMap(messages=header.need("messages", *_CONVERSATION)))
    if not (wanted.prompt or wanted.completion or (header.find(*_PROMPT) and header.find(*_COMPLETION))):
        if input_ids := header.find("input_ids"):
            return ColumnMap(input_ids=input_ids, masks=_masks(header, *_TOKEN_MASKS))
        if segments := header.find("segments"):
            return ColumnMap(segments=segments)
        if (text := header.find("text")) and not header.find(*_PROMPT, *_COMPLETION):
            return _document(header, text)
    return _prompted(header, header.need("prompt", *_PROMPT), header.need("completion", *_COMPLETION, "response"))


def find_document(header: Header) -> ColumnMap:
    """Find the columns as `find_sft_columns` does, but prefer a text column."""
    if header.wanted == Columns() and (text := header.find("text")):
        return ColumnMap(text=text)
    return find_sft_columns(header)


def find_pair(header: Header) -> ColumnMap:
    wanted, example = header.wanted, "{prompt: question, chosen: good, rejected: bad}"
    if not (wanted.chosen or header.find(*_CHOSEN)) and (both := header.find("output")):
        replies = [both]
    else:
        replies = [header.need(names[0], *names, example=example) for names in (_CHOSEN, _REJECTED)]
    # With no prompt, each side is a whole conversation or a whole text.
    has_prompt = wanted.prompt or header.find(*_PROMPT, "question")
    found = _prompted(header, header.need("prompt", *_PROMPT, "question") if has_prompt else None, *replies)
    return replace(found, is_pair=True, messages=None if has_prompt else header.find(*_CONVERSATION))


def find_forgettable(header: Header) -> ColumnMap:
    return replace(
        find_sft_columns(header), forget=header.need("forget") if header.wanted.forget else header.find("forget")
    )


def find_judged(header: Header) -> ColumnMap:
    """Find a conversation, or a prompt and its reply, and the label that says whether the reply is good."""
    wanted, example = header.wanted, "{prompt: question, completion: answer, label: liked}"
    label = header.need("label", "label", "kto_tag", example=example)
    if wanted.messages or (not wanted.prompt and not wanted.completion and header.find(*_CONVERSATION)):
        found = _in_context(header, ColumnMap(messages=header.need("messages", *_CONVERSATION)))
    else:
        prompt = header.need("prompt", *_PROMPT, "question", example=example)
        found = _prompted(header, prompt, header.need("completion", *_COMPLETION, "response", example=example))
    return replace(found, desirable=label, train_flags=tuple(name for name in found.train_flags if name != label))


def find_labelled(header: Header) -> ColumnMap:
    example, texts = "{text: review, label: stars}", ("text", "sentence", *_PROMPT)
    label = header.need("label", "label", "category", "class", "labels", *_COMPLETION, example=example)
    if not (header.wanted.text or header.find(*texts)) and (input_ids := header.find("input_ids")):
        return ColumnMap(input_ids=input_ids, masks=_masks(header, "attention_mask"), label=label)
    return ColumnMap(prompt=header.need("text", *texts, example=example), label=label)


def _prompted(header: Header, prompt: str | None, *replies: str) -> ColumnMap:
    has_details = prompt and (_plain(prompt) == "instruction" or not header.wanted.prompt)
    details = header.find("input") if has_details else None
    details = None if details in (prompt, *replies) else details
    history = prompt and header.find("history")
    history = None if history in (prompt, *replies) else history
    instruction = header.find("instruction") if prompt and not header.wanted.prompt else None
    instruction = None if instruction in (prompt, *replies) else instruction
    found = ColumnMap(prompt=prompt, details=details, unread_instruction=instruction, replies=replies, history=history)
    return _in_context(header, found)


def _document(header: Header, text: str) -> ColumnMap:
    return ColumnMap(text=text, image=_image(header))


def _in_context(header: Header, found: ColumnMap) -> ColumnMap:
    return replace(
        found,
        system=header.find("system"),
        tools=header.find("tools", "functions"),
        variables=header.find("chat_template_kwargs"),
        image=_image(header),
        train_flags=tuple(column for column in header.find_all(*ROW_FLAGS) if column not in found.names),
        unsupported=header.find_all("videos", "audios"),
    )


def _masks(header: Header, *names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name in header.names)


def _image(header: Header) -> str | None:
    """Find the image column. A row may lack it, even where the job names it."""
    return header.find(header.wanted.image) if header.wanted.image else header.find("image", "images")


def _plain(name: str) -> str:
    return name.strip().casefold()
