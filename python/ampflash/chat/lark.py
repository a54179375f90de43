"""Builds fragments of grammars in llguidance's Lark dialect. User text is JSON-escaped, so it cannot inject rules."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from ampflash.chat.json_schema import MAX_SCHEMA_DEPTH
from ampflash.chat.schema_numbers import with_writable_numbers
from ampflash.errors import RequestError
from ampflash.schema import Json

MAX_SCHEMA_BYTES = 2**20
MAX_REFERENCES = 256  # distinct `$ref`s in a schema; limited because llguidance recurses for each one
# The most characters in all of a schema's regexes together. llguidance's compile time is quadratic in a regex's length.
MAX_PATTERN_LENGTH = 8192
# The model may write any of an object's optional properties next, so each one makes the token masks slower to compute.
MAX_OPTIONAL_PROPERTIES = 2048
MAX_PROPERTIES = 8192  # a grammar may have 65,000 symbols in llguidance, and each property needs up to six
# At most 64 characters, because a model that is allowed unlimited white space sometimes never stops writing it.
SOME_WHITESPACE = r"[ \t\r\n]{1,64}"
# These limit the count of digits, because a model that is forced into a call may write digits forever.
NUMBER_RULES = r"""
INTEGER: /-?(0|[1-9][0-9]{0,19})/
NUMBER: INTEGER /(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?/
"""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def token(token_id: int | None) -> str:
    return f"<[{token_id}]>"


def either(options: list[str]) -> str:
    """A choice among Lark expressions. An empty string among them makes the choice optional."""
    written = " | ".join(dict.fromkeys(filter(None, options))) or '""'
    return f"({written}){'' if all(options) else '?'}"


def json_value(schema: Json, **options: object) -> str:
    """The Lark expression for JSON that fits `schema`.

    `options` are llguidance's JSON options. If the schema sets some itself, under `x-guidance`, those win.
    """
    if len({each["$ref"] for each in check_size(schema) if isinstance(each.get("$ref"), str)}) > MAX_REFERENCES:
        raise RequestError(f"A schema may refer to at most {MAX_REFERENCES} definitions.")
    own = schema.get("x-guidance")
    schema = with_writable_numbers(schema)
    return "%json " + json.dumps(schema | {"x-guidance": options | (own if isinstance(own, dict) else {})})


def writable_name(name: str, pattern: str) -> str:
    """Returns a tool's name. Raises RequestError unless it matches `pattern`, the chat format's rule for names."""
    if not re.fullmatch(pattern, name):
        raise RequestError(f"This model cannot write the tool name {json.dumps(name):.80}.", "tools")
    return name


def cannot_enforce(what: str) -> RequestError:
    return RequestError(f"A strict tool's {what} cannot be enforced. Remove it, or `strict`.", "tools")


def within_limits(schema: Json) -> Json:
    """A pydantic validator of a schema's size and depth. Raises ValueError."""
    if len(to_json(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema is larger than {MAX_SCHEMA_BYTES // 2**20} MiB")
    if sum(1 for _ in _levels(schema)) > MAX_SCHEMA_DEPTH:
        raise ValueError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    return schema


def check_size(schema: Json) -> list[Json]:
    """Raises RequestError if the schema is too costly to enforce. Returns all its dicts, nested ones included."""
    objects = [each for level in _levels(schema) for each in level if isinstance(each, dict)]
    if sum(map(len, {pattern for each in objects for pattern in _patterns(each)})) > MAX_PATTERN_LENGTH:
        raise RequestError(f"A schema's patterns may have at most {MAX_PATTERN_LENGTH:,} characters together.")
    with_properties = [each for each in objects if isinstance(each.get("properties"), dict)]
    if sum(len(each["properties"]) for each in with_properties) > MAX_PROPERTIES:
        raise RequestError(f"A schema may have at most {MAX_PROPERTIES:,} properties.")
    for each in with_properties:
        required = each["required"] if isinstance(each.get("required"), list) else []
        if len(each["properties"].keys() - map(str, required)) > MAX_OPTIONAL_PROPERTIES:
            raise RequestError(
                f"An object in a schema may have at most {MAX_OPTIONAL_PROPERTIES:,} optional properties."
            )
    return objects


def _levels(schema: Json) -> Iterator[list[Any]]:
    """For each nesting depth in turn, yields a list of all the schema's dicts and lists at that depth."""
    level: list[Any] = [schema]
    while level:
        yield level
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in values if isinstance(value, dict | list)]


def _patterns(schema: Json) -> Iterator[str]:
    keys = ("pattern", "whitespace_pattern", "item_separator", "key_separator")
    yield from (pattern for pattern in map(schema.get, keys) if isinstance(pattern, str))
    if isinstance(by_name := schema.get("patternProperties"), dict):
        yield from by_name
