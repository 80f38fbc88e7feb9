"""`--set FIELD=VALUE`: changes one field of a job, before it is validated."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import yaml

from kubetune_api.base import Section
from kubetune_api.errors import InputError
from kubetune_api.kubectl_yaml import Loader
from kubetune_api.spec import Spec

_NULLS = ("", "~", "null", "Null", "NULL")


def apply_override(document: dict[str, Any], override: str) -> None:
    """Change one field of a job's spec, in place."""
    field, equals, value = override.partition("=")
    if not field or not equals:
        raise InputError(f"--set {field}: expected field=value, such as training.maxSteps=5")
    *parents, last = "spec", *(path := path_of(field))
    node: Any = document
    try:
        for part in parents:
            if isinstance(node, dict) and node.get(part) is None:
                node[part] = {}
            node = node[int(part) if isinstance(node, list) else part]
        given = _text(value) if _takes_only_text(path) else yaml.load(value, Loader)
        node[int(last) if isinstance(node, list) else last] = given
    except (IndexError, TypeError, ValueError):
        raise InputError(f"--set {field}: the manifest has no such place") from None
    except yaml.YAMLError as error:
        raise InputError(f"--set {field}: the value is not YAML: {getattr(error, 'problem', error)}") from None


def path_of(field: str) -> list[str]:
    """Split a field's name, such as `data.train[0].path`, into its keys and indices under `spec`."""
    return re.findall(r"[^.\[\]]+", field.removeprefix("spec."))


def _text(value: str) -> str | None:
    """Take a value as it is typed, unless it is null or in quotes. To YAML, the run id 4419546e55 is a number."""
    with suppress(yaml.YAMLError):
        node = yaml.compose(value, Loader)
        if isinstance(node, yaml.ScalarNode) and node.style and not value[node.end_mark.index :].strip():
            return str(node.value)
    return None if value.strip() in _NULLS else value.strip()


def _takes_only_text(path: Sequence[str]) -> bool:
    kinds: list[Any] = [Spec]
    for part in path:
        kinds = [inner for kind in kinds for inner in _alternatives(_inside(kind, part))]
    return kinds == [str]


def _inside(kind: Any, part: str) -> Any:
    if isinstance(kind, type) and issubclass(kind, Section):
        return next((field.annotation for field in kind.model_fields.values() if field.alias == part), Any)
    return get_args(kind)[-1] if get_origin(kind) in (list, dict) else Any


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    elif annotation is not NoneType:
        yield annotation
