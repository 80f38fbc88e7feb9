"""The protocol of an experiment tracker: it takes the lines of metrics.jsonl, and knows how many it has."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from kubetune_api.records import EvaluationRecord, Outcome, StepRecord

Line = StepRecord | EvaluationRecord


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same in every attempt."""
    name: str
    project: str
    settings: dict[str, Any]
    folder: Path
    """For the clients' own files."""


class Connection(Protocol):
    held: int
    """How many lines the tracker had when the connection was made."""

    def send(self, first: int, lines: Sequence[Line]) -> None:
        """Append lines. `first` is the number of the first of them, from 0."""

    def close(self, outcome: Outcome) -> None: ...


def scalars(line: Line) -> dict[str, float]:
    """Name a line's figures. A scorer with the name of one that is added here goes under `metrics/`."""
    if isinstance(line, EvaluationRecord):
        added = {f"perplexity{length}": value for length, value in (line.perplexity_by_length or {}).items()}
    else:
        speed = {"tokensPerSecond": line.tokens / line.seconds} if line.seconds else {}
        added = {"learningRate": line.learning_rate, "gradNorm": line.grad_norm} | speed
    own = {f"metrics/{name}" if name in added else name: value for name, value in line.metric_values.items()}
    return {f"{section(line)}/{name}": value for name, value in (own | added).items()}


def section(line: Line) -> str:
    return line.split if isinstance(line, EvaluationRecord) else "train"
