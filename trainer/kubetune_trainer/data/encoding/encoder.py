"""Tokenises examples, and masks the labels of the tokens that are not trained."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import ClassVar, TypeVar

import numpy as np

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_trainer.data.encoding.instructions import Instructions, read_pool
from kubetune_trainer.data.encoding.origins import with_origin
from kubetune_trainer.data.encoding.preprocessor import Preprocessor
from kubetune_trainer.data.encoding.sequences import Tokenised, TurnTokenizer, merged
from kubetune_trainer.data.examples import Content, Example, Reader, Segments, Tokens
from kubetune_trainer.data.formats.cells import require_unicode, with_location
from kubetune_trainer.data.formats.columns import ColumnFinder
from kubetune_trainer.data.formats.conversation import Conversation, ConversationReader
from kubetune_trainer.data.formats.messages import IMAGE
from kubetune_trainer.data.images import Image
from kubetune_trainer.data.rows import IGNORE_INDEX, Integers, Row
from kubetune_trainer.data.templates.base import Turn, stop_ids
from kubetune_trainer.data.templates.text import leading_ids
from kubetune_trainer.runtime.heartbeat import tick

T = TypeVar("T")

_BATCH_ROWS, _BATCH_BYTES = 256, 2**18
_USUAL_TOKEN_LENGTH, _SPARE_TOKENS = 6, 256


class Encoder:
    """Encodes for a causal language model. Of a conversation the replies are trained; of a document, everything."""

    makes_blocks: ClassVar[bool] = False
    """Whether the rows are then concatenated and cut into blocks of one length."""
    keeps_origins: ClassVar[bool] = False
    """Whether training rows have an `Origin`, as held-out rows do."""
    needs_replies: ClassVar[bool] = True

    def __init__(
        self, preprocessor: Preprocessor, manifest: Manifest, find: ColumnFinder, forgets: bool = False
    ) -> None:
        """With `forgets`, a row is to be unlearned unless it says otherwise."""
        self.preprocessor, self.max_length, template = preprocessor, preprocessor.max_length, preprocessor.template
        self.trains_prompts = manifest.spec.data.train_on_prompt or self.makes_blocks
        conversations = ConversationReader(template.details_heading, self.trains_prompts, self.needs_replies)
        self.reader = Reader(
            find,
            conversations,
            takes_images=bool(preprocessor.vision),
            could_take_images=preprocessor.could_take_images,
            forgets_by_default=forgets,
            template=template,
        )
        self.instructions = Instructions(read_pool(manifest), manifest.spec.training.seed, preprocessor)
        self._before_documents = leading_ids(preprocessor.tokenizer)
        self._turn_tokenizer = TurnTokenizer(preprocessor.tokenizer, template.first_ids)
        self._stop_ids = set(stop_ids(preprocessor.tokenizer, template))
        self.identity: list[object] = [
            *(
                type(self).__name__,
                find.__name__,
                preprocessor.tokenizer_fingerprint,
                preprocessor.vocabulary_size,
                self.max_length,
            ),
            *(
                template.name,
                template.jinja,
                self.trains_prompts,
                self.instructions.pool,
                preprocessor.could_take_images,
            ),
            preprocessor.vision and preprocessor.vision.fingerprint,
        ]
        """Everything but the rows that decides the tokens. It is the cache's key."""

    @property
    def empty_dataset_advice(self) -> str:
        return f"no row has anything to train in its first {self.max_length} tokens. Raise data.maxLength"

    def describe_losses(self, read: int, cut: int, dropped: int) -> str:
        limit = f"data.maxLength ({self.max_length} tokens)"
        return f"of {read} rows, {cut} were cut at {limit} and {dropped} dropped with nothing left to train"

    def encode_all(self, examples: Iterable[tuple[T, Example]]) -> Iterator[tuple[T, Row | None]]:
        """Encode examples a batch at a time. Whatever tag comes with an example comes back with its row."""
        for batch in _batches(examples):
            tick()
            yield from zip((tag for tag, _ in batch), self.encode([example for _, example in batch]), strict=True)

    def encode(self, examples: Sequence[Example]) -> list[Row | None]:
        """Encode a batch.

        A row is None if truncation leaves it nothing to train, or it is flagged not to be trained.
        """
        contents = [content for example in examples for content in example.contents]
        documents = self._documents([content for content in contents if isinstance(content, str)])
        rows = []
        for example in examples:
            with with_location(example.where):
                sides = [self._side(example, content, documents) for content in example.contents]
            rows.append(_row(example, sides))
        return rows

    def _side(self, example: Example, content: Content, documents: dict[str, list[int]]) -> Row | None:
        """Encode one content: the whole row, or one side of a preference pair."""
        prompts: dict[int, int] = {}
        if isinstance(content, Conversation):
            row = self.masked_row(sequences := list(merged(self._turns(content, example.images))))
            prompts = {length: at for sequence in sequences for length, at in sequence.prompts.items()}
        elif isinstance(content, str):
            row = self._document(documents[content]) if content.strip() else None
        else:
            row = self._given(content := content if isinstance(content, Tokens) else self._tokens_of(content))
        return row and with_origin(row, example, content, prompts.get(row.prompt_length), self.preprocessor)

    def _documents(self, texts: list[str]) -> dict[str, list[int]]:
        """Tokenise documents together, which the tokenizer spreads over the cores."""
        end = self.preprocessor.tokenizer.eos_token
        ended = [self.shortened(text.removesuffix(end) + end) for text in texts]
        ids = self.preprocessor.tokenizer(ended, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        return dict(zip(texts, ids, strict=True))

    def _document(self, ids: list[int]) -> Row | None:
        input_ids = self.checked(self._with_leading_ids(ids))
        labels = input_ids if self.trains_prompts else np.append(np.full(len(input_ids) - len(ids), IGNORE_INDEX), ids)
        return self.truncated(Row(input_ids, labels))

    def _with_leading_ids(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._before_documents)] == self._before_documents else self._before_documents + ids

    def _ids_of(self, text: str) -> list[int]:
        return list(self.preprocessor.tokenizer.encode(self.shortened(text), add_special_tokens=False, verbose=False))

    def _tokens_of(self, segments: Segments) -> Tokens:
        ids, labels = list[int](), list[int]()
        for text, trained in zip(segments.texts, segments.trained, strict=True):
            own = self._ids_of(text)
            ids += own
            labels += own if trained else [IGNORE_INDEX] * len(own)
        return Tokens(ids, labels)

    def _turns(self, conversation: Conversation, images: tuple[Image, ...]) -> Iterator[Tokenised]:
        """Tokenise each turn, as far as the first whose prompt fills the length limit."""
        for turn in self.preprocessor.template.turns(conversation):
            tokens = self._turn(turn, conversation, images)
            yield tokens
            if not self.makes_blocks and max(tokens.prompts, default=0) >= self.max_length:
                return

    def _turn(self, turn: Turn, conversation: Conversation, images: tuple[Image, ...]) -> Tokenised:
        require_unicode(turn.prompt + turn.reply + turn.after, "a tool, a call or a message's key")
        spans: list[tuple[int, int]] = []
        if vision := self.preprocessor.vision:
            if vision.count(turn.reply):
                raise InputError("a reply cannot hold an image")
            images = images[: sum(message["content"].count(IMAGE) for message in conversation.messages[: turn.at])]
            prompt, spans = vision.expanded(turn.prompt, images)
            turn = replace(turn, prompt=prompt, after="" if vision.count(turn.after) else turn.after)
        prompt, reply = turn.prompt if spans else self.shortened(turn.prompt), self.shortened(turn.reply)
        turn = replace(turn, prompt=prompt, reply=reply, after=self.shortened(turn.after))
        tokens = self._turn_tokenizer.tokenise(turn, spans, images)
        inside = (tokens.ids[at] for at in np.flatnonzero(tokens.trained)[:-1].tolist())
        if not self.makes_blocks and (early := self._stop_ids.intersection(inside)):
            token = self.preprocessor.tokenizer.convert_ids_to_tokens(min(early))
            raise InputError(f"message {turn.at + 1} holds {token!r}, at which generation would stop. Take it out")
        return tokens

    def masked_row(self, sequences: list[Tokenised]) -> Row | None:
        """Build a conversation's row, with the prompts masked. If they are trained, a shared prefix is trained once."""
        rows, cut = [], False
        for before, tokens in zip([None, *sequences], sequences, strict=False):
            if tokens.is_image[self.max_length :].any():
                return None  # An image is never cut.
            trained = tokens.trained
            if self.trains_prompts:
                shared = len(commonprefix([before.ids, tokens.ids])) if before else 0  # noqa: RUF071
                trained = trained | (np.arange(len(trained)) >= shared) & ~tokens.is_image
            input_ids, cut = self.checked(tokens.ids), cut or len(tokens.ids) > self.max_length
            prompt_length = max((length for length in tokens.prompts if length < self.max_length), default=0)
            labels = np.where(trained, input_ids, IGNORE_INDEX)
            rows.append(self.truncated(Row(input_ids, labels, prompt_length=prompt_length, images=tokens.images)))
        kept = [row for row in rows if row]
        return replace(kept[-1], earlier=tuple(kept[:-1]), cut=cut) if kept else None

    def _given(self, tokens: Tokens) -> Row | None:
        labels, input_ids = self.checked(tokens.labels), self.checked(tokens.input_ids)
        prompt_length = tokens.prompt_length if tokens.prompt_length < self.max_length else 0
        return self.truncated(Row(input_ids, input_ids if self.trains_prompts else labels, prompt_length=prompt_length))

    def shortened(self, text: str) -> str:
        """Drop the end of a text that goes far past the length limit, which would only be tokenised to be cut."""
        enough = 2 * self.max_length + _SPARE_TOKENS
        length = _USUAL_TOKEN_LENGTH * enough
        while not self.makes_blocks and 2 * length < len(text):
            if (
                len(self.preprocessor.tokenizer.encode(text[:length], add_special_tokens=False, verbose=False))
                >= enough
            ):
                return text[:length]
            length *= 2
        return text

    def checked(self, ids: list[int]) -> Integers:
        """Return the ids as an array, and refuse any that has no embedding."""
        if (largest := max(ids, default=0)) >= self.preprocessor.vocabulary_size:
            known = largest < len(self.preprocessor.tokenizer)
            token = self.preprocessor.tokenizer.convert_ids_to_tokens(largest) if known else largest
            raise InputError(f"the model has no embedding for the token {token!r}. Check model.tokenizer")
        return np.array(ids, dtype=np.int64)

    def truncated(self, row: Row) -> Row | None:
        """Truncate a row to the length limit. Returns None if that leaves nothing to train."""
        labels = np.append(IGNORE_INDEX, row.labels[1 : self.max_length])  # Nothing predicts a row's first token.
        row = replace(row, input_ids=row.input_ids[: self.max_length], labels=labels, cut=len(labels) < row.length)
        return row if row.supervised else None


def _row(example: Example, sides: list[Row | None]) -> Row | None:
    kept = [side for side in sides if side]
    if not kept or len(kept) < len(sides):
        return None
    cut = any(side.cut for side in kept)
    rejected = replace(kept[1], serialized_origin="") if kept[1:] else None
    return replace(kept[0], group=example.group, rejected=rejected, cut=cut)


def _batches(examples: Iterable[tuple[T, Example]]) -> Iterator[list[tuple[T, Example]]]:
    batch, size = [], 0
    for tagged in examples:
        batch.append(tagged)
        size += tagged[1].size
        if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
