"""Translates JSON schemas into grammar rules for the notation in which Gemma writes a call's arguments."""

import json
import re
from typing import Any
from urllib.parse import unquote

from ampflash.chat.lark import MAX_SCHEMA_DEPTH, either, json_value, literal
from ampflash.errors import RequestError
from ampflash.schema import Json

MAX_RULES = 25_000  # llguidance takes 65,000 symbols, and a rule has a few
_BARE_KEY = r'[^\s:,{}\[\]"]+'
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PLAIN_TYPES = ("string", "integer", "number", "boolean")
_MOST_COUNTED = 4096  # a larger bound on a length would cost more than it is worth
# Numbers are bounded, because a model that is forced into a call can get lost in one.
_COMMON_RULES = rf"""
anything: string | NUMBER | BOOLEAN | "null" | "[" (anything ("," anything)*)? "]" | any_object
any_object: "{{" (key anything ("," key anything)*)? "}}"
key: /{_BARE_KEY}:/ | quote /(?s:.+)/ quote ":"
string: quote /(?s:.*)/ quote
BOOLEAN: "true" | "false"
INTEGER: /-?(0|[1-9][0-9]{{0,19}})/
NUMBER: INTEGER /(\.[0-9]{{1,20}})?([eE][+-]?[0-9]{{1,2}})?/
"""


class GemmaNotation:
    """Keys come sorted, as in Gemma's template. Keywords that are unknown or malformed restrict nothing."""

    def __init__(self, quote: str) -> None:
        self._rules = [f"quote: {quote}", _COMMON_RULES]
        self._root: Json = {}
        self._named: dict[int, tuple[Json, str]] = {}  # by identity, which holding the schema keeps unique
        self._depth = 0

    @property
    def rules(self) -> str:
        return "\n".join(self._rules)

    def arguments(self, schema: Json) -> str:
        self._root, self._named = schema, {}
        return self._value(_merged(self._resolved(schema), {"type": "object"}))

    def _rule(self, body: str = "") -> str:
        if len(self._rules) > MAX_RULES:
            raise RequestError(f"The tools' schemas need more than {MAX_RULES:,} grammar rules.", "tools")
        self._rules.append(f"r{len(self._rules)}: {body}")
        return f"r{len(self._rules) - 1}"

    def _value(self, schema: object) -> str:
        schema = self._resolved(schema)
        if not schema or self._depth >= MAX_SCHEMA_DEPTH:
            return "anything"
        if schema.keys() <= {"type", "description", "title", "default"} and schema.get("type") in _PLAIN_TYPES:
            return self._of_type(schema["type"], schema)  # most parameters need no rule of their own
        if id(schema) not in self._named:
            place = len(self._rules)
            self._named[id(schema)] = schema, self._rule()  # named first, as it may refer to itself
            self._depth += 1
            body = self._body(schema)
            self._depth -= 1
            self._rules[place] += body
        return self._named[id(schema)][1]

    def _resolved(self, schema: Any) -> Json:
        for _ in range(MAX_SCHEMA_DEPTH):
            if not isinstance(schema, dict) or not isinstance(pointer := schema.get("$ref"), str):
                break
            schema = self._root if pointer.startswith("#") else None
            for step in unquote(pointer).split("/")[1:]:
                schema = _inside(schema, step.replace("~1", "/").replace("~0", "~"))
        return schema if isinstance(schema, dict) else {}

    def _body(self, schema: Json) -> str:
        if "const" in schema:
            return self._constant(schema["const"])
        if options := _typed(schema.get("enum"), list):
            return either([self._constant(option) for option in options])
        for keyword in ("allOf", "anyOf", "oneOf"):
            if parts := [self._resolved(part) for part in _typed(schema.get(keyword), list)]:
                rest = {key: value for key, value in schema.items() if key != keyword}
                if keyword == "allOf":
                    return self._value(_merged(rest, *parts))
                return either([self._value(_merged(rest, part) if rest else part) for part in parts])
        kinds = schema.get("type") or ("object" if "properties" in schema else "array" if "items" in schema else "any")
        kinds = [*(kinds if isinstance(kinds, list) else [kinds]), *(["null"] if schema.get("nullable") else [])]
        return either([self._of_type(kind, schema) for kind in dict.fromkeys(str(kind).lower() for kind in kinds)])

    def _of_type(self, kind: str, schema: Json) -> str:
        match kind:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                fewest, most = _bounds(schema, "minLength", "maxLength")
                if not fewest and most is None:
                    return "string"
                return f"quote /(?s:.){{{fewest},{'' if most is None else most}}}/ quote"
            case "integer" | "number":
                bounds = {key: schema[key] for key in _NUMBER_BOUNDS if type(schema.get(key)) in (int, float)}
                return json_value({"type": kind, **bounds}, whitespace_flexible=False) if bounds else kind.upper()
            case "boolean":
                return "BOOLEAN"
            case "null":
                return '"null"'
        return "anything"

    def _array(self, schema: Json) -> str:
        fewest, most = _bounds(schema, "minItems", "maxItems")
        if prefix := _typed(schema.get("prefixItems"), list):
            return _listed("[", [self._value(item) for item in prefix], "]")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items"))
        more = "" if most == 1 else f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def _object(self, schema: Json) -> str:
        required = {name: None for name in _typed(schema.get("required"), list) if isinstance(name, str)}
        properties = required | _typed(schema.get("properties"), dict)
        members = [
            (self._rule(f"{_key(name)} {self._value(properties[name])}"), name in required)
            for name in sorted(properties, key=str.lower)
            if properties[name] is not False
        ]
        if members:
            return f'"{{" {self._some_of(members)}{"" if required else "?"} "}}"'
        if schema.get("additionalProperties") is False:
            return '"{" "}"'
        member = f"key {self._value(schema.get('additionalProperties'))}"
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _some_of(self, members: list[tuple[str, bool]]) -> str:
        """At least one, and all that are required. Halving keeps the rules few and shallow."""
        if len(members) == 1:
            return members[0][0]
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        first, second = map(self._some_of, halves)
        needs_first, needs_second = (any(required for _, required in half) for half in halves)
        alone = [half for half, excluded in ((first, needs_second), (second, needs_first)) if not excluded]
        return self._rule(" | ".join([f'{first} "," {second}', *alone]))

    def _constant(self, value: object) -> str:
        if isinstance(value, str):
            return f"quote {literal(value)} quote"
        if isinstance(value, list):
            return _listed("[", [self._constant(item) for item in value], "]")
        if isinstance(value, dict):
            names = sorted(value, key=str.lower)
            return _listed("{", [f"{_key(name)} {self._constant(value[name])}" for name in names], "}")
        return literal(json.dumps(value))


def _typed(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()


def _inside(container: Any, step: str) -> Any:
    try:
        return container[int(step) if isinstance(container, list) else step]
    except (LookupError, TypeError, ValueError):
        return None


def _bounds(schema: Json, lower: str, upper: str) -> tuple[int, int | None]:
    fewest, most = (n if type(n) is int and 0 <= n <= _MOST_COUNTED else None for n in map(schema.get, (lower, upper)))
    return fewest or 0, None if most is None else max(most, fewest or 0)


def _merged(*schemas: Json) -> Json:
    properties = {name: value for each in schemas for name, value in _typed(each.get("properties"), dict).items()}
    required = [name for each in schemas for name in _typed(each.get("required"), list)]
    merged = {key: value for each in schemas for key, value in each.items()}
    return merged | {"required": required} | ({"properties": properties} if properties else {})


def _key(name: str) -> str:
    return literal(f"{name}:") if re.fullmatch(_BARE_KEY, name) else f'quote {literal(name)} quote ":"'


def _listed(opener: str, items: list[str], closer: str) -> str:
    return " ".join((literal(opener), ' "," '.join(items), literal(closer)))
