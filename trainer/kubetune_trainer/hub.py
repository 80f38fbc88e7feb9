"""The Hub, and which failures to reach it are the user's."""

from collections.abc import Iterator
from contextlib import contextmanager

import huggingface_hub
from huggingface_hub import errors

from kubetune_api.errors import InputError, KubetuneError, UnreachableError

_UNREACHABLE = (
    ConnectionError,
    TimeoutError,
    errors.HTTPError,
    errors.RevisionResolutionError,
    errors.LocalEntryNotFoundError,
)


def resolve_commit(field: str, repo: str, revision: str, repo_type: str = "model") -> str:
    kind = "no folder, and no model" if repo_type == "model" else "no dataset"
    with loading(f"{field}: {repo} is {kind} that the Hub offers at revision {revision}"):
        return str(huggingface_hub.resolve_revision(repo, repo_type=repo_type, revision=revision).resolved)


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Blame a library's failure to load something on the input, unless another try could succeed."""
    try:
        yield
    except (KubetuneError, MemoryError):
        raise
    except Exception as error:
        causes = list(_chain(error))
        if _is_unreachable(causes):
            raise UnreachableError(f"{what.partition(':')[0]}: the Hub cannot be reached: {error}") from error
        if any(_is_machine_fault(cause) for cause in causes):
            raise
        raise InputError(f"{what}: {str(error).strip()[:600]}") from error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_unreachable(causes: list[BaseException]) -> bool:
    for cause in causes:
        if isinstance(cause, errors.HfHubHTTPError):
            return cause.response.status_code >= 500 or cause.response.status_code == 429
    return any(isinstance(cause, _UNREACHABLE) for cause in causes)


def _is_machine_fault(error: BaseException) -> bool:
    """A full disk, a failing mount or too little memory."""
    if isinstance(error, OSError):
        return error.errno is not None and not isinstance(error, (FileNotFoundError, PermissionError))
    return "out of memory" in str(error) or "allocate memory" in str(error)
