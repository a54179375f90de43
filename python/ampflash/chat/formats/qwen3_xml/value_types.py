"""Gives a parameter's text its type. Qwen writes strings without quotes, so only the schema tells "3" from 3."""

import ast
import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ampflash.chat.alternatives import ANY, Alternatives
from ampflash.chat.json_schema import typed
from ampflash.schema import Json

_INTEGER = "-?(0|[1-9][0-9]*)"
# If a parameter may be either a string or another type, it gets the other type when its text matches that type's regex
# here. grammar.py also gives these regexes to llguidance, so they must be valid in both Python and Rust.
SPELLINGS = {
    # Qwen3.5's template writes Python's None, True and False, so the model does too.
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _INTEGER,
    "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r"\[.*",
    "object": r"\{.*",
}
_FIRST_LETTERS = {"integer": "-0123456789", "number": "-0123456789", "array": "[", "object": "{"}
_LONGEST_WORD = len("false")
_LONGEST_LITERAL = 2**16  # in characters; ast.literal_eval needs hundreds of bytes of memory for each


@dataclass(frozen=True)
class ValueType:
    kinds: frozenset[str]  # JSON Schema's names of the types allowed
    choices: frozenset[str]  # strings that the schema lists; these stay strings, even "None" or "3"

    def begins_string(self, start: str) -> bool:
        """Whether every value that begins with `start` is a string."""
        if self.kinds == {"string"}:
            return True
        undecided = len(start) <= _LONGEST_WORD or any(start[0] in _FIRST_LETTERS.get(kind, "") for kind in self.kinds)
        return "string" in self.kinds and not undecided

    def to_json(self, text: str) -> str:
        """The value as JSON. Text that fits no allowed type becomes a string, which the client can then reject."""
        spelled = any(re.fullmatch(SPELLINGS[kind], text, re.DOTALL) for kind in self.kinds - {"string"})
        other = (spelled or "string" not in self.kinds) and text not in self.choices and _as_json(text.strip())
        return other or json.dumps(text, ensure_ascii=False)


class ParameterTypes:
    """The types of one function's parameters."""

    def __init__(self, schema: Json) -> None:
        self._schema = schema
        self._known: dict[str, ValueType] = {}
        self.alternatives = Alternatives(schema)

    @cached_property
    def variants(self) -> list[Json]:
        """The sets of parameters that the function takes. There are several if its schema is a union."""
        return self.alternatives.of(self._schema | {"type": "object"})

    @cached_property
    def declared(self) -> dict[str, list[object]]:
        """For each parameter's name, its schema in each variant that has it."""
        schemas: dict[str, list[object]] = {}
        for variant in self.variants:
            for name, schema in typed(variant.get("properties"), dict).items():
                schemas.setdefault(name, []).append(schema)
        return schemas

    def of(self, key: str) -> ValueType:
        if key not in self._known:
            schemas = self.declared.get(key) or [variant.get("additionalProperties") for variant in self.variants]
            branches = self.alternatives.of({"anyOf": schemas})
            kinds = {branch["type"] for branch in branches} or {ANY}
            choices = (text for branch in branches if branch["type"] == "string" for text in branch.get("enum", ()))
            self._known[key] = ValueType(
                frozenset({"string", *SPELLINGS} if ANY in kinds else kinds), frozenset(choices)
            )
        return self._known[key]


def _as_json(text: str) -> str | None:
    """Converts a Python literal or nearly valid JSON to JSON, or returns None.

    Valid JSON is returned unchanged, so that no digit of a number is lost.
    """
    unreadable = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
    with suppress(*unreadable):
        json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, which JSON lacks
        return text
    with suppress(*unreadable):
        return json.dumps(json.loads(text, strict=False), allow_nan=False)
    with suppress(*unreadable), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of unknown escapes such as \d
        # Only these forms go to Python's parser, which would read `1,000` as a tuple and `3 # days` as 3.
        if len(text) <= _LONGEST_LITERAL and (
            text in ("True", "False", "None") or text[:1] + text[-1:] in ("[]", "{}")
        ):
            return json.dumps(ast.literal_eval(text), allow_nan=False)
    return None
