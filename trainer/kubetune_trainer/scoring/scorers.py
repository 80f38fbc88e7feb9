"""Applies a job's scorers to generated replies."""

import logging
import math
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import SupportsFloat

import numpy as np
import torch
from numpy.typing import NDArray

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Sample
from kubetune_api.spec import Spec
from kubetune_api.spec.scorers import Scorer
from kubetune_trainer.data.rows import Integers, Origin, Row
from kubetune_trainer.inputs.user_code import load_function
from kubetune_trainer.runtime.heartbeat import tick
from kubetune_trainer.runtime.world import World
from kubetune_trainer.scoring.comparisons import COMPARISONS, last_number
from kubetune_trainer.scoring.replies import ReplyReader
from kubetune_trainer.scoring.tool_calls import has_these_calls

log = logging.getLogger(__name__)

Scores = NDArray[np.float64]

_MOST_CHARACTERS = 2000


def scorers_by_field(spec: Spec, with_metrics: bool = True) -> dict[str, Scorer]:
    metrics = spec.evaluation.metrics if with_metrics else []
    lists: dict[str, Sequence[Scorer]] = {"rewards": spec.rewards, "evaluation.metrics": metrics}
    return {f"{field}[{at}]": scorer for field, scorers in lists.items() for at, scorer in enumerate(scorers)}


class Scorers:
    def __init__(self, manifest: Manifest, scorers: dict[str, Scorer], reader: ReplyReader) -> None:
        """`scorers` are keyed by the field or the flag that an error names."""
        self._scorers, self.reader = scorers, reader
        self.names = [scorer.metric for scorer in scorers.values()]
        self._functions = {
            field: load_function(manifest, field if field.startswith("--") else f"{field}.function", scorer.function)
            for field, scorer in scorers.items()
            if scorer.function
        }
        for function in self._functions.values():
            function.require_keywords("prompt", "completion", "row")
        for field, scorer in scorers.items():
            if scorer.type == "toolCall":
                reader.require_readable_calls(field)

    def check(self, origins: Iterable[Origin]) -> None:
        """Refuse a row that cannot be scored, and point out those on which no reply can score."""
        numeric = [field for field, scorer in self._scorers.items() if scorer.type == "numericMatch"]
        hopeless = []
        for origin in origins:
            self._require_expected(origin)
            if numeric and last_number(self.reader.answer(origin.expected or "")) is None:
                hopeless.append(origin.where)
            tick()
        if hopeless:
            log.warning(
                "%s: numericMatch is always 0 where the row's own reply has no number. Such rows: %d, first %s",
                numeric[0],
                len(hopeless),
                hopeless[0],
            )

    def score(self, origin: Origin, reply: Integers) -> list[float]:
        self._require_expected(origin)
        return [self._score(field, scorer, origin, reply) for field, scorer in self._scorers.items()]

    def score_all(
        self, rows: Sequence[Row], replies: Sequence[Integers], world: World, between: Callable[[], None]
    ) -> Scores:
        """Split the replies between the ranks, which call `between` together after each: [rows, scorers]."""
        scores = np.zeros((len(rows), len(self.names)))
        for start in range(0, len(rows), world.size):
            if (at := start + world.rank) < len(rows):
                scores[at] = self.score(rows[at].origin, replies[at])
            tick()
            between()
        return world.all_reduce_(torch.from_numpy(scores)).numpy()

    def means(self, scores: Scores) -> dict[str, float]:
        return dict(zip(self.names, scores.mean(0).tolist(), strict=True))

    def sample(self, row: Row, reply: Integers, scores: Scores) -> Sample:
        """Describe a scored reply for the log and the report."""
        origin = row.origin
        expected = "\n".join(filter(None, [origin.expected, *map(str, origin.tool_calls)]))
        texts = {"prompt": origin.prompt, "generated": self.reader.text(reply), "expected": expected}
        shown = {name: _shortened(text) for name, text in texts.items()}
        return Sample(**shown, where=origin.where, scores=dict(zip(self.names, scores.tolist(), strict=True)))

    def _require_expected(self, origin: Origin) -> None:
        for field, scorer in self._scorers.items():
            if origin.expected is None and scorer.compares:
                raise InputError(
                    f"{origin.where}: {field}: {scorer.type} compares with the row's own reply, and it has none. "
                    "Give it one, or name its column in data.columns.completion"
                )

    def _score(self, field: str, scorer: Scorer, origin: Origin, reply: Integers) -> float:
        text = self.reader.text(reply)
        if scorer.type == "toolCall":
            return float(has_these_calls(self.reader.marked_text(reply), origin.tool_calls))
        if scorer.type in COMPARISONS:
            return float(COMPARISONS[scorer.type](*map(self.reader.answer, (text, origin.expected or ""))))
        with _time_limit(scorer.timeout_seconds, f"{origin.where}: {field}"):
            if scorer.pattern:
                return float(bool(re.search(scorer.pattern, text)))
            function = self._functions[field]
            result = function(origin.where, prompt=origin.prompt, completion=text, row=origin.row)
        try:
            if isinstance(result, SupportsFloat) and math.isfinite(number := float(result)):
                return number
        except (TypeError, ValueError, OverflowError, RuntimeError):  # An array of several numbers, say.
            pass
        raise function.wrong_result(origin.where, result, "a finite number")


class _TimeUp(BaseException):
    """It is no `Exception`, so that the user's code does not catch it."""


@contextmanager
def _time_limit(seconds: float, what: str) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _TimeUp

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)
        yield
    except _TimeUp:
        raise InputError(f"{what} gave no score in {seconds:g} seconds. Mend it, or raise its timeoutSeconds") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
