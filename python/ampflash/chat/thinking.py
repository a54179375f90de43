"""Reads the various request fields and server flags that turn thinking on or off."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationError

from ampflash.schema import Json

_OFF = ("none", "off", "no", "false", "disabled", "disable", "0", "null")
_SWITCHES = ("enable_thinking", "preserve_thinking")
_EFFORTS = ("max", "xhigh", "high", "medium", "low", "minimal")
_BOOLEAN = TypeAdapter(bool)


def _read_effort(effort: object) -> object:
    if not isinstance(effort, str | bool):
        return effort
    word = str(effort).strip().lower()
    return "none" if word in _OFF else word or None


def _read_switches(variables: Json) -> Json:
    """Converts the thinking switches to booleans, because a template would take the string "false" as true."""
    read = {name: value for name, value in variables.items() if value is not None or name not in _SWITCHES}
    for name in read.keys() & _SWITCHES:
        try:
            read[name] = _BOOLEAN.validate_python(read[name])
        except ValidationError:
            raise ValueError(f"`{name}` must be true or false, not {read[name]!r:.40}") from None
    if _read_effort(read.get("reasoning_effort")) == "none":
        read.setdefault("enable_thinking", False)
    return read


def nearest_efforts(effort: object) -> list[str]:
    """`_EFFORTS` sorted by distance from `effort`, the higher effort first in a tie. Empty if `effort` is unknown."""
    if (word := _read_effort(effort)) not in _EFFORTS:
        return []
    return sorted(_EFFORTS, key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(word)))


Effort = Annotated[str | None, BeforeValidator(_read_effort)]  # a reasoning effort; any word in _OFF becomes "none"
TemplateVariables = Annotated[Json, AfterValidator(_read_switches)]
