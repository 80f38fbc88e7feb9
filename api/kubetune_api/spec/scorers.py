"""Scorers judge a generated reply. They serve both as evaluation metrics and as rewards."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, field_validator

from kubetune_api.base import Function, Location, Rule, Section
from kubetune_api.records import BUILT_IN_METRICS

ScorerType = Literal["exactMatch", "contains", "numericMatch", "jsonMatch", "toolCall", "regex", "chrf", "python"]
MetricName = Annotated[str, Field(max_length=63, pattern="^[A-Za-z][-A-Za-z0-9_]*$")]

MOST_SCORERS = 16


class Scorer(Section):
    type: ScorerType
    """How a reply is scored. regex and python need no expected reply; the others compare with the row's own."""
    name: MetricName | None = None
    """The name under which its mean is reported. Default: the type."""
    pattern: Location | None = None
    """For regex: a Python regular expression. A reply in which it is found scores 1."""
    function: Function | None = None
    """For python: FILE.py:FUNCTION. It is called with the keywords prompt, completion and row, and returns a number."""
    timeout_seconds: Annotated[float, Field(gt=0, le=86400)] = 60
    """For regex and python: the run stops if one reply takes longer to score."""

    rules = (
        Rule(
            "pattern",
            "type regex needs a pattern, and no other type takes one",
            "has(self.pattern) == (self.type == 'regex')",
            lambda s: bool(s.pattern) == (s.type == "regex"),
        ),
        Rule(
            "function",
            "type python needs a function, and no other type takes one",
            "has(self.function) == (self.type == 'python')",
            lambda s: bool(s.function) == (s.type == "python"),
        ),
        Rule(
            "timeoutSeconds",
            "applies only to types regex and python",
            "self.type in ['regex', 'python'] || self.timeoutSeconds == 60.0",
            lambda s: s.type in ("regex", "python") or s.timeout_seconds == 60,
        ),
        Rule(
            "name",
            f"these names are taken: {', '.join(BUILT_IN_METRICS)}",
            f"!has(self.name) || !(self.name in {list(BUILT_IN_METRICS)})",
            lambda s: s.name not in BUILT_IN_METRICS,
        ),
    )

    @field_validator("pattern")
    @classmethod
    def _compile(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @property
    def metric(self) -> str:
        return self.name or self.type

    @property
    def compares(self) -> bool:
        """Whether it needs the row's own reply."""
        return self.type not in ("regex", "python")


class Reward(Scorer):
    weight: float = 1
    """A reply's reward is the sum of its scores, each times its weight."""


def repeated_name(scorers: Sequence[Scorer]) -> str | None:
    names = [scorer.metric for scorer in scorers]
    return next((name for name in names if names.count(name) > 1), None)
