"""pydantic's findings, in the words of someone who is writing a manifest. No value is quoted: it could be a secret."""

import re
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic.alias_generators import to_camel

from kubetune_api.base import Section
from kubetune_api.spec import Spec

MIGRATING = "docs/migrating.md gives our fields for those of transformers, peft and Axolotl"

_PATTERNS = {
    "metadata.name": "lower-case letters, digits and hyphens, such as my-job-2",
    "spec.model.fromJob": "a Kubernetes name: the metadata.name of that job, such as my-sft",
    "spec.data.transform": "FILE.py:FUNCTION, such as rows.py:reshape",
    "spec.rewards[].function": "FILE.py:FUNCTION, such as scores.py:brief",
    "spec.rewards[].name": "letters, digits, hyphens and underscores, starting with a letter",
    "spec.export.uri": "s3://, gs:// or az://BUCKET/FOLDER, with the keys in AWS_, GOOGLE_ or AZURE_ variables",
    "spec.export.hubRepo": "OWNER/NAME",
    "spec.tracking.project": "a name without any of \\ # ? % :",
    "spec.cluster.storage.size": "a size such as 500Gi",
}
_PATTERNS |= {f"spec.evaluation.metrics[].{name}": _PATTERNS[f"spec.rewards[].{name}"] for name in ("function", "name")}


def describe(problem: Any) -> str:
    kind, context = problem["type"], problem.get("ctx", {})
    parts = [*problem["loc"], context["field"]] if kind == "field" else problem["loc"]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")
    message = problem["msg"]
    if kind == "model_type":
        sections = (section for _, section in _sections(Spec, "") if section.__name__ == context["class_name"])
        example = "".join(f", such as {{{_names(section)[0]}: ...}}" for section in list(sections)[:1])
        message = f"Input should be a mapping{example}"
    elif kind == "string_type" and isinstance(problem["input"], int | float):
        message += ". Put it in quotes, or YAML reads it as a number, or as true or false"
    elif kind == "string_pattern_mismatch" and (form := _PATTERNS.get(re.sub(r"\[\d+]", "[]", field))):
        message = f"Input should be {form}"
    elif message.startswith("unknown field"):
        message += _elsewhere(parts[-1], message)
    return f"{field}: {message}"


def _elsewhere(name: str, message: str) -> str:
    """Point to the right field for a name that belongs to another section, or to another program."""
    if message.endswith(f" {to_camel(name)}"):
        return ""
    places = [path + known for path, section in _sections(Spec, "spec.") for known in _names(section)]
    if place := min((p for p in places if p.endswith(f".{to_camel(name)}")), key=lambda p: p.count("."), default=None):
        return f". Did you mean {place}?"
    return f". {MIGRATING}" if "_" in name else ""


def _names(section: type[Section]) -> list[str]:
    return [field.alias or name for name, field in section.model_fields.items()]


def _sections(annotation: Any, path: str) -> Iterator[tuple[str, type[Section]]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield path, annotation
        for name, field in zip(_names(annotation), annotation.model_fields.values(), strict=True):
            yield from _sections(field.annotation, f"{path}{name}.")
    for inner in get_args(annotation):
        yield from _sections(inner, f"{path[:-1]}[]." if get_origin(annotation) is list else path)
