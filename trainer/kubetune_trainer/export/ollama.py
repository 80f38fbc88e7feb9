"""Writes the Modelfile with which Ollama chats in the trained format.

Ollama takes a Go template, into which Jinja cannot be translated. So the trained template is observed: most write each
message as it is, after a text that follows from its role and the role before. One that does more gets no Modelfile.
"""

import json
import logging
from itertools import pairwise
from pathlib import Path
from typing import Any

from kubetune_api.errors import InputError
from kubetune_trainer.data.formats.conversation import Conversation
from kubetune_trainer.data.templates import Template
from kubetune_trainer.model.source import ModelSource

log = logging.getLogger(__name__)

MODELFILE = "Modelfile"
START, SYSTEM, USER, ASSISTANT, END = "start", "system", "user", "assistant", "end"
Separators = dict[tuple[str, str], str]
"""What stands between two messages, by their roles."""

_USUAL = [(*system, *(USER, ASSISTANT) * turns, USER) for system in ((), (SYSTEM,)) for turns in (0, 1, 2, 11)]
_UNUSUAL = [(ASSISTANT, USER), (SYSTEM, ASSISTANT, USER), (USER, SYSTEM, USER), (USER, ASSISTANT, SYSTEM, USER)]
# Escaping, a change of case, and any work on lines or on a long text would alter this.
_TEXT = "Text {}: \"a\" 'B' <i> & \\ {{x}} é中\n\n\tline  two" + " and more" * 300 + "."
_JOINED = "\n\n"  # as Ollama joins neighbouring messages of one role


class InexpressibleError(Exception):
    """Why Ollama cannot be given the trained format."""


def write_modelfile(folder: Path, base: ModelSource) -> None:
    """Add a Modelfile to the export of a model that generates text, or log why there can be none."""
    if base.inputs.labels:
        return
    try:
        if base.vision:
            raise InexpressibleError("the model takes images")
        if any(folder.glob("modeling*.py")):
            raise InexpressibleError("the model has code of its own")
        text = modelfile(base.template, base.tokenizer)
    except InexpressibleError as reason:
        log.info("The export has no Modelfile for Ollama: %s", reason)
        return
    (folder / MODELFILE).write_text(text, encoding="utf-8")
    _add_rope_keys(folder / "config.json")


def modelfile(template: Template, tokenizer: Any) -> str:
    if not all(stop.isprintable() and '"' not in stop for stop in template.stop_tokens):
        raise InexpressibleError("a stop token holds a quote or a line break")
    # Ollama adds no token of its own, since transformers saves no add_bos_token.
    separators = separators_of(template, tokenizer.decode(template.first_ids))
    lines = [
        "# In this folder: ollama create NAME",
        "# export.json has this file's checksum. To change it, edit a copy here, and add --file COPY.",
        "FROM .",
        f'TEMPLATE """{_go_template(separators)}"""',
        *(f'PARAMETER stop "{stop}"' for stop in template.stop_tokens),
        "PARAMETER repeat_penalty 1",  # Ollama's own would bend the replies that were trained.
    ]
    return "\n".join(lines) + "\n"


def separators_of(template: Template, first: str) -> Separators:
    """Learn the separators from conversations of several shapes. The usual ones must all agree on them."""
    known: Separators = {}
    for roles in _USUAL:
        try:
            prompt = first + _prompt(template, roles)
        except InputError as error:
            if roles[0] == SYSTEM:  # Then no row had system text either.
                continue
            raise InexpressibleError(str(error)) from None
        known = _extended(known, roles, prompt)
    for roles in _UNUSUAL:
        try:
            known = _extended(known, roles, first + _prompt(template, roles))
        except (InputError, InexpressibleError):
            continue
    return _completed(known)


def _texts(roles: tuple[str, ...]) -> list[str]:
    return [_TEXT.format(f"{number} of {len(roles)}") for number in range(len(roles))]


def _prompt(template: Template, roles: tuple[str, ...]) -> str:
    """Return what training would put before the reply to messages of these roles."""
    messages = [{"role": role, "content": text} for role, text in zip(roles, _texts(roles), strict=True)]
    *_, turn = template.turns(Conversation([*messages, {"role": ASSISTANT, "content": "Reply."}]))
    return turn.prompt


def _extended(known: Separators, roles: tuple[str, ...], prompt: str) -> Separators:
    """Split a prompt at its messages, and add the pieces to those that are known."""
    pieces, rest, extended = [], prompt, dict(known)
    for text in _texts(roles):
        if prompt.count(text) != 1 or text not in rest:
            raise InexpressibleError("the chat template moves, repeats or rewrites a message")
        piece, _, rest = rest.partition(text)
        pieces.append(piece)
    for pair, piece in zip(pairwise((START, *roles, END)), [*pieces, rest], strict=True):
        if extended.setdefault(pair, piece) != piece:
            raise InexpressibleError("what the chat template puts between messages follows from more than their roles")
    return extended


def _completed(known: Separators) -> Separators:
    """Give the roles in any order a format: a client may send them so, and Ollama drops a long chat's oldest messages.

    Where the template has no place for a system message, it is the user's. An empty one goes before a lone reply.
    """
    separators = {(USER, USER): _JOINED} | known
    if (SYSTEM, USER) not in known:
        separators |= {(SYSTEM, role): separators[USER, role] for role in (USER, ASSISTANT)}
    for last in (START, USER, ASSISTANT):
        separators.setdefault((last, SYSTEM), separators[last, USER])
    for last in (START, SYSTEM):
        separators.setdefault((last, ASSISTANT), separators[last, USER] + separators[USER, ASSISTANT])
    return separators


def _go_template(separators: Separators) -> str:
    """Write the template. A reply that comes last is left open, for the model to go on with."""
    cases = [
        f'{{{{- if eq $pair "{last} {role}" }}}}{{{{ {_go_string(text)} }}}}{{{{ end }}}}'
        for (last, role), text in separators.items()
        if role != END
    ]
    lines = [
        f'{{{{- $last := "{START}" }}}}',
        "{{- range .Messages }}",
        '{{- $role := "user" }}{{ if eq .Role "system" "assistant" }}{{ $role = .Role }}{{ end }}',
        '{{- $pair := print $last " " $role }}',
        *cases,
        "{{- .Content }}",
        "{{- $last = $role }}",
        "{{- end }}",
        f'{{{{- if ne $last "assistant" }}}}{{{{ {_go_string(separators[USER, END])} }}}}{{{{ end }}}}',
    ]
    return "\n".join(lines)


def _go_string(text: str) -> str:
    """Quote a text. Ollama drops whatever is not printable from a Modelfile."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)


def _add_rope_keys(path: Path) -> None:
    """Repeat `rope_parameters` under its keys of transformers 4. Ollama reads only those, or takes 10,000."""
    config = json.loads(path.read_bytes())
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
        if (kind := rope.get("rope_type", "default")) != "default":
            config["rope_scaling"] = rope | {"type": kind}
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
