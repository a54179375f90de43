"""Validates untrusted JSON with pydantic, and turns failures into one-sentence error messages."""

import re
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import from_json, to_json

from ampflash.errors import RequestError, StartupError

Json = dict[str, Any]
_Item = TypeVar("_Item")
# A list that stops validating at its first bad item: errors for a million items would take gigabytes.
Many = Annotated[list[_Item], Field(fail_fast=True)]

_UNION_MEMBER = re.compile(r"(constrained-)?(str|int|float|bool)|_[A-Z]\w+|.*\[.*")


class Schema(BaseModel):
    """The base of our JSON models. Unknown keys are ignored, and null means the same as absent."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


_Parsed = TypeVar("_Parsed")


def parse(kind: type[_Parsed], data: object, source: str) -> _Parsed:
    """Validates start-up input, raising StartupError. `source` names the file, flag or option in the message."""
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        raise StartupError(f"{source}: {_first_problem(error)[1]}.") from None


def parse_request(kind: type[_Parsed], data: object) -> _Parsed:
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        field, sentence = _first_problem(error)
        raise RequestError(f"{sentence}.", field or None) from None


def encodable(data: Json) -> Json:
    """Replaces each infinite float by a string such as "Infinity", since JSON cannot represent it.

    Such floats arise when a request holds a number that is too large for a float, such as 1e999.
    """
    result: Json = from_json(to_json(data, inf_nan_mode="strings"))
    return result


def _first_problem(error: ValidationError) -> tuple[str, str]:
    """Returns the invalid field's path, and a sentence that says what is wrong with it.

    For a union, pydantic reports an error for each member type. The error with the longest path is used.
    """
    problems = error.errors(include_url=False)
    siblings = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(siblings, key=lambda problem: len(problem["loc"]))
    # Drop the type names that pydantic puts in the path for a union, as in "content.list[Part].0" or
    # "tool_choice._NamedChoice.name".
    field = ".".join(step for step in map(str, problem["loc"]) if not _UNION_MEMBER.fullmatch(step))
    if problem["type"] == "missing":
        return field, f"`{field}` is missing"
    if problem["type"] == "extra_forbidden":
        return field, f"`{field}` is not a known field"
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] != "value_error":
        reason += f", got {problem['input']!r:.80}"
    return field, f"`{field}`: {reason}" if field else reason
