"""cluster.activeDeadlineSeconds. Its clock runs across attempts, and stops in a queue and for an upstream job."""

from typing import Final

from kubetune_api.objects import Reason
from kubetune_api.status import Phase
from kubetune_operator.decide.builder import DecisionBuilder

EXCEEDED: Final = "DeadlineExceeded"


def exceeded(builder: DecisionBuilder) -> Reason | None:
    limit = builder.cluster.active_deadline_seconds
    if limit is None or _spent(builder) < limit:
        return None
    message = f"The job has been active for {limit} seconds, which is its cluster.activeDeadlineSeconds."
    return Reason(EXCEEDED, f"{message} Raise that to go on from the last checkpoint.")


def reset(builder: DecisionBuilder) -> None:
    builder.set(active_since=None, active_seconds=None)


def update_clock(builder: DecisionBuilder, phase: Phase) -> None:
    if phase in ("Suspended", "Succeeded", "Failed"):
        reset(builder)
    elif phase == "Queued" or builder.link.wait:
        builder.set(active_since=None, active_seconds=_spent(builder))
    else:
        builder.set(active_since=builder.status.active_since or builder.now)
        if limit := builder.cluster.active_deadline_seconds:
            builder.requeue_after(max(1, limit - _spent(builder)))


def _spent(builder: DecisionBuilder) -> int:
    since = builder.status.active_since or builder.now
    return (builder.status.active_seconds or 0) + int((builder.now - since).total_seconds())
