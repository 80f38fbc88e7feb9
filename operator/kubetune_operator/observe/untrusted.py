"""Parses what a pod reports. It runs the user's image, and nothing that it says may break a status or leak a secret."""

import math
import re
from typing import Final, TypeVar

from pydantic import ValidationError

from kubetune_api.records import Report, Result
from kubetune_api.spec.cluster import WORKSPACE, ClusterSpec
from kubetune_api.text import without_passwords

MAX_REPORT_BYTES: Final = 16384
MAX_MESSAGE_LENGTH: Final = 1024  # the most that an event holds

_SHORTEST_SECRET = 8
_MOST_METRICS = 48
_R = TypeVar("_R", bound=Report)


def report(text: str | bytes) -> Report | None:
    return _read(Report, text)


def result(text: str | bytes) -> Result | None:
    return _read(Result, text)


def reason(word: str) -> str:
    return word if re.fullmatch("[A-Z][A-Za-z]{0,63}", word) else "Error"


def evaluations(reported: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """Keep the finite figures that have a metric's name."""

    def is_sound(name: str, value: float) -> bool:
        return math.isfinite(value) and bool(re.fullmatch(r"[A-Za-z][-A-Za-z0-9_]{0,62}", name))

    return {
        split: dict([item for item in reported[split].items() if is_sound(*item)][:_MOST_METRICS])
        for split in ("validation", "test")
        if split in reported
    }


def digest(text: str | None) -> str | None:
    return text if re.fullmatch("[0-9a-f]{10}", text or "") else None


def message(text: str, cluster: ClusterSpec) -> str:
    """Make text fit for a status: short, with no terminal escapes and no value from the job's environment."""
    for variable in cluster.env:
        value = variable.value or ""
        if len(value) >= _SHORTEST_SECRET and not value.startswith(WORKSPACE):  # messages name folders there
            text = text.replace(value, f"${variable.name}")
    text = without_passwords(text, (variable.value for variable in cluster.env if variable.value))
    text = "".join(character if character.isprintable() or character == "\n" else " " for character in text)
    return text if len(text) <= MAX_MESSAGE_LENGTH else f"{text[: MAX_MESSAGE_LENGTH - 3]}..."


def _read(model: type[_R], text: str | bytes) -> _R | None:
    try:
        record = model.model_validate_json(text)
    except ValidationError:
        return None
    counts = [saved.step for saved in (record.checkpoint, record.snapshot) if saved]
    if progress := record.progress:
        counts += [progress.step, progress.total_steps or 0, progress.eta_seconds or 0]
    return record if all(0 <= count < 2**53 for count in counts) else None
