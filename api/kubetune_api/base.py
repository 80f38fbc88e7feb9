"""The bases of every model: camelCase on the wire, and rules that the API server enforces too."""

import difflib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

# The API server refuses a CEL rule whose cost it cannot bound, so strings and lists have a largest size.
Name = Annotated[str, Field(min_length=1, max_length=256)]
Location = Annotated[str, Field(min_length=1, max_length=4096)]
Function = Annotated[str, Field(max_length=4096, pattern=r"^.+\.py:[A-Za-z_][A-Za-z0-9_]*$")]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Steps = Annotated[int, Field(ge=0, le=2**31 - 1)]

DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
ObjectName = Annotated[str, Field(max_length=253, pattern=rf"^{DNS_LABEL}(\.{DNS_LABEL})*$")]


class Record(BaseModel):
    """Something that kubetune writes. Fields that a later release adds are passed over."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        frozen=True,
    )

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def to_json(self, indent: int | None = None) -> str:
        return self.model_dump_json(exclude_none=True, indent=indent)


@dataclass(frozen=True)
class Rule:
    """A condition on several fields: `cel` for the API server, `holds` for everyone else."""

    field: str
    message: str
    cel: str
    holds: Callable[[Any], object]


class Section(Record):
    """Something that a user writes. It accepts what the API server accepts, and nothing else."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, validate_by_name=False, validate_default=True
    )

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name in given:
            if name not in known:
                (nearest,) = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
                raise field_error(str(name), f"unknown field; the nearest known one is {nearest}")
        return {name: value for name, value in given.items() if value is not None}  # null means absent

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise field_error(rule.field, rule.message)
        return self


def refuse_nulls(values: dict[str, Any]) -> dict[str, Any]:
    """Refuse a null inside a field that takes any keys."""
    for name, value in leaves(values):
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{name} is no finite number, which kubectl cannot send")
    for key, value in values.items():
        if value is None:
            raise ValueError(f"{key} is null, which kubectl apply drops; a cluster would train another model")
        if isinstance(value, dict):
            refuse_nulls(value)
    return values


def field_error(field: str, message: str) -> PydanticCustomError:
    return PydanticCustomError("field", "{message}", {"field": field, "message": message})


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each plain value inside, with its dotted name."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{name}[{index}]")
    else:  # kubectl sends 1.0 as 1
        yield name, int(value) if isinstance(value, float) and value.is_integer() else value
