"""Finds the columns that hold a row's parts."""

from dataclasses import dataclass
from functools import lru_cache

from kubetune_api.errors import InputError
from kubetune_api.spec.data import Columns


@dataclass(frozen=True)
class Found:
    """Either `messages`, or `prompt` and `completion`."""

    messages: str | None = None
    prompt: str = ""
    completion: str = ""
    details: str | None = None
    """The `input` that goes with an `instruction`."""
    system: str | None = None
    tools: str | None = None


@lru_cache(maxsize=256)
def find_columns(wanted: Columns, header: tuple[str, ...]) -> Found:
    """The columns that the job names, else the usual ones. Case and surrounding spaces do not matter."""

    def find(*names: str) -> str | None:
        for name in names:
            matches = [column for column in header if column == name] or [
                column for column in header if _plain(column) == _plain(name)
            ]
            if len(matches) > 1:
                raise InputError(f"there are {len(matches)} columns named {name}")
            if matches:
                return matches[0]
        return None

    def need(role: str, *usual: str) -> str:
        named = getattr(wanted, role)
        if column := find(named) if named else find(*usual):
            return column
        present = ", ".join(repr(column[:40]) for column in header[:20]) or "none"
        if named:
            raise InputError(f"there is no column {named!r} (columns.{role}). The columns are {present}")
        raise InputError(
            f"no column holds the {role}. The columns are {present}; "
            "set data.columns, such as {prompt: question, completion: answer} or {messages: dialogue}"
        )

    system, tools = find("system"), find("tools")
    conversation_names = ("messages", "conversations")
    if wanted.messages or (not wanted.prompt and not wanted.completion and find(*conversation_names)):
        return Found(messages=need("messages", *conversation_names), system=system, tools=tools)
    prompt, completion = need("prompt", "prompt", "instruction", "input"), need("completion", "completion", "output")
    details = find("input") if _plain(prompt) == "instruction" or not wanted.prompt else None
    details = None if details in (prompt, completion) else details
    return Found(prompt=prompt, completion=completion, details=details, system=system, tools=tools)


def _plain(name: str) -> str:
    return name.strip().casefold()
