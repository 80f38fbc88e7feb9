"""cluster.activeDeadlineSeconds. Its clock runs across attempts, and stands still while the job is queued."""

from typing import Final

from kubetune_api.status import Phase
from kubetune_operator.decide.draft import Draft
from kubetune_operator.observation import Why

EXCEEDED: Final = "DeadlineExceeded"


def exceeded(draft: Draft) -> Why | None:
    limit = draft.cluster.active_deadline_seconds
    if limit is None or _spent(draft) < limit:
        return None
    message = f"The job has been active for {limit} seconds, which is its cluster.activeDeadlineSeconds."
    return Why(EXCEEDED, f"{message} Raise that to go on from the last checkpoint.")


def reset(draft: Draft) -> None:
    draft.set(active_since=None, active_seconds=None)


def keep_time(draft: Draft, phase: Phase) -> None:
    if phase in ("Suspended", "Succeeded", "Failed"):
        reset(draft)
    elif phase == "Queued":
        draft.set(active_since=None, active_seconds=_spent(draft))
    else:
        draft.set(active_since=draft.status.active_since or draft.now)
        if limit := draft.cluster.active_deadline_seconds:
            draft.look_again_in(max(1, limit - _spent(draft)))


def _spent(draft: Draft) -> int:
    since = draft.status.active_since or draft.now
    return (draft.status.active_seconds or 0) + int((draft.now - since).total_seconds())
