"""YAML as kubectl reads it, within limits that keep a small file from taking much time or memory."""

import re
from collections.abc import Hashable
from itertools import chain
from typing import Any, NamedTuple

import yaml

MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS, MAX_DIGITS = 64, 100_000, 2**20, 100
_NOT_IN_JSON = ("binary", "set", "omap", "pairs")


class _Size(NamedTuple):
    """Of a node, with its aliases written out."""

    depth: int
    values: int
    characters: int


class Loader(yaml.SafeLoader):
    """3e-4 is a number, 1.0 is 1, dates and 12:30 are text, and a key appears once."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._sizes: dict[yaml.Node, _Size] = {}
        self._depth = self._copied_values = self._copied_characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        self._require_room(1, event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._count_copy(node, event)
        elif isinstance(node, yaml.ScalarNode):
            self._sizes[node] = _Size(1, 1, len(node.value))
        else:
            inside = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            depths, values, characters = zip(_Size(0, 1, 0), *(self._sizes[child] for child in inside), strict=True)
            self._sizes[node] = _Size(1 + max(depths), sum(values), sum(characters))
        return node

    def _require_room(self, depth: int, event: yaml.Event) -> None:
        if self._depth + depth > MAX_DEPTH:
            raise _refusal(f"values may be nested at most {MAX_DEPTH} deep", event)

    def _count_copy(self, node: yaml.Node, alias: yaml.Event) -> None:
        if not (size := self._sizes.get(node)):
            raise _refusal("an alias may not stand inside its own anchor", alias)
        self._require_room(size.depth, alias)
        self._copied_values += size.values
        self._copied_characters += size.characters
        if self._copied_values > MAX_VALUES or self._copied_characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} keys and values, of {MAX_CHARACTERS:,} characters"
            raise _refusal(f"the aliases of a file may repeat at most {limits}", alias)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind in _NOT_IN_JSON:
            raise _refusal(f"a manifest cannot hold !!{kind}", node)
        try:
            value = super().construct_object(node, deep)
            return value.encode().decode() if isinstance(value, str) else value  # An escape can write half a character.
        except (ValueError, LookupError, TypeError):
            raise _refusal(f"this is no valid {kind}", node) from None

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))

    def construct_number(self, node: yaml.ScalarNode) -> float | str:
        text = self.construct_text(node)
        if ":" in text:
            return text
        if len(text) > MAX_DIGITS:
            raise _refusal(f"a number may have at most {MAX_DIGITS} digits", node)
        if node.tag.endswith(":int"):
            return int(self.construct_yaml_int(node))
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() and abs(number) < 2**53 else number

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be text", key)
            if key.value in seen:
                raise _refusal(f"{key.value} appears twice", key)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class Dumper(yaml.SafeDumper):
    """Quotes the text that `Loader` or kubectl would read as a number, or as true or false."""


def _refusal(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


Loader.add_constructor("tag:yaml.org,2002:float", Loader.construct_number)
Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_number)
Loader.add_constructor("tag:yaml.org,2002:timestamp", Loader.construct_text)
Loader.add_constructor("tag:yaml.org,2002:value", Loader.construct_text)  # a bare =
Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"^[yYnN]$"), "yYnN")
Dumper.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^[-+]?0(\d+|o[0-7]+)$"), "-+0")
yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789", Loader, Dumper
)
