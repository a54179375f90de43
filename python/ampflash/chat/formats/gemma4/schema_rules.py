"""Translates JSON schemas into grammar rules for Gemma's tool-call arguments, which are not quite JSON."""

import json
from functools import cache
from typing import Any

from ampflash.chat.formats.gemma4.notation import BARE_KEY, is_bare, sorted_keys
from ampflash.chat.json_schema import (
    DEFINITIONS,
    MAX_SCHEMA_DEPTH,
    UNENFORCED_KEYWORDS,
    agree,
    bounds,
    merged,
    target_of,
    type_names,
    typed,
)
from ampflash.chat.lark import NUMBER_RULES, cannot_enforce, check_size, either, json_value, literal
from ampflash.chat.patterns import search_pattern, string_conditions
from ampflash.errors import RequestError
from ampflash.schema import Json

MAX_RULES = 25_000  # llguidance allows 65,000 grammar symbols, and a rule uses a few
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PLAIN_TYPES = ("string", "integer", "number", "boolean")
_NO_RESTRICTION = ("$ref", "description", "title", "default", "examples", "$schema", *DEFINITIONS)
_COMMON_RULES = rf"""
anything: string | NUMBER | BOOLEAN | "null" | "[" (anything ("," anything)*)? "]" | any_object
any_object: "{{" (key anything ("," key anything)*)? "}}"
key: /{BARE_KEY}:/ | quote /(?s:.+)/ quote ":"
string: quote /(?s:.*)/ string_end
BOOLEAN: "true" | "false"
{NUMBER_RULES}
"""
# Gemma delimits strings with a special quote token, and sometimes uses it for quotes inside a string too. The grammar
# must allow such inner quotes, or it would cut those strings short. For calls that `tool_choice` forces,
# _FORCED_STRINGS allows only inner quotes that cannot be mistaken for the string's end. For other calls,
# _CHOSEN_STRINGS allows ambiguous inner quotes too. If the parser then cannot tell where a string ends, the client gets
# the call as plain text.
_FORCED_STRINGS = r"""
string_end: quote
member_text: string | quote /(?s:.+)/ (quote QUOTATION quote /(?s:.*)/)+ quote
QUOTATION: /(\s*[^\s,}\]](?s:.*)|\s*)[A-Za-z0-9]((?s:.*)[^:=;\s])?/
"""
_CHOSEN_STRINGS = r"""
string_end: (quote /\s*([^\s,}\]](?s:.*))?/ quote /(?s:.*)/)* (quote | closer)
member_text: string
"""


class SchemaRules:
    """Collects Lark rules for several schemas.

    The caller must define the rules `quote` (Gemma's string delimiter) and `closer` (the token that ends a call).
    """

    def __init__(self, *, forced: bool) -> None:
        self._forced = forced
        self._rules = [_COMMON_RULES, _FORCED_STRINGS if forced else _CHOSEN_STRINGS]
        self._strict = False
        self._root: Json = {}
        # Maps id(schema) to (schema, the name of its rule). Keeping the schema alive stops Python from reusing its id.
        self._named: dict[int, tuple[Json, str]] = {}
        # Maps id(schema) to (schema, that schema with its `$ref` resolved).
        self._targets: dict[int, tuple[object, Json]] = {}
        self._depth = 0
        self._search_pattern = cache(search_pattern)  # cached, as many properties may share a pattern

    @property
    def rules(self) -> str:
        return "\n".join(self._rules)

    def arguments(self, schema: Json, *, strict: bool) -> str:
        """Returns the grammar rule for a call's arguments.

        A schema keyword that cannot be enforced raises an error if `strict`, and is ignored otherwise.
        """
        check_size(schema)
        self._root, self._named, self._targets, self._strict = schema, {}, {}, strict
        return self._value(merged(self._resolved(schema), {"type": "object"}))

    def _rule(self, body: str = "") -> str:
        if len(self._rules) > MAX_RULES:
            raise RequestError(f"The tools' schemas need more than {MAX_RULES:,} grammar rules.", "tools")
        self._rules.append(f"r{len(self._rules)}: {body}")
        return f"r{len(self._rules) - 1}"

    def _terminal(self, body: str) -> str:
        """Defines a Lark terminal and returns its name.

        llguidance matches a long list of alternatives more cheaply as a terminal than as a rule.
        """
        self._rules.append(f"T{len(self._rules)}: {body}")
        return f"T{len(self._rules) - 1}"

    def _cannot_enforce(self, what: str) -> None:
        if self._strict:
            raise cannot_enforce(what)

    def _value(self, schema: object) -> str:
        if id(schema) not in self._targets:
            self._targets[id(schema)] = schema, self._resolved(schema)
        schema = self._targets[id(schema)][1]
        if not schema or self._depth >= MAX_SCHEMA_DEPTH:
            return "anything"
        if schema.keys() <= {"type", "description", "title", "default"} and schema.get("type") in _PLAIN_TYPES:
            return self._of_type(schema["type"], schema)  # most parameters need no rule of their own
        if id(schema) not in self._named:
            place = len(self._rules)
            # Record the rule's name before building its body, because the schema may refer to itself.
            self._named[id(schema)] = schema, self._rule()
            self._depth += 1
            body = self._body(schema)
            self._depth -= 1
            self._rules[place] += body
        return self._named[id(schema)][1]

    def _resolved(self, schema: Any) -> Json:
        for _ in range(MAX_SCHEMA_DEPTH):
            if not isinstance(schema, dict) or not isinstance(pointer := schema.get("$ref"), str):
                break
            if (target := target_of(pointer, self._root)) is None:
                self._cannot_enforce(f"`$ref` {pointer!r:.80}")
            restrictions = {key: value for key, value in schema.items() if key not in _NO_RESTRICTION}
            schema = merged(typed(target, dict), restrictions) if restrictions else target
        return schema if isinstance(schema, dict) else {}

    def _body(self, schema: Json) -> str:
        for keyword in filter(schema.get, UNENFORCED_KEYWORDS):
            self._cannot_enforce(f"`{keyword}`")
        if "const" in schema:
            return self._constant(schema["const"])
        if options := typed(schema.get("enum"), list):
            options = [*options, None] if schema.get("nullable") else options
            texts = [literal(option) for option in options if isinstance(option, str) and option]
            others = [self._constant(option) for option in options if not (isinstance(option, str) and option)]
            return either([*([f"quote {self._terminal(either(texts))} quote"] if texts else []), *others])
        for keyword in ("allOf", "anyOf", "oneOf"):
            if parts := [self._resolved(part) for part in typed(schema.get(keyword), list)]:
                rest = {key: value for key, value in schema.items() if key != keyword}
                if keyword == "allOf":
                    if not agree([rest, *parts]):
                        self._cannot_enforce("`allOf` whose parts set the same keyword")
                    return self._value(merged(rest, *parts))
                return either([self._value(merged(rest, part) if rest else part) for part in parts])
        kinds = [*(type_names(schema) or ["any"]), *(["null"] if schema.get("nullable") else [])]
        return either([self._of_type(kind, schema) for kind in kinds])

    def _of_type(self, kind: str, schema: Json) -> str:
        match kind:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return self._string(schema)
            case "integer" | "number":
                limits = {key: schema[key] for key in _NUMBER_BOUNDS if type(schema.get(key)) in (int, float)}
                return json_value({"type": kind, **limits}, whitespace_flexible=False) if limits else kind.upper()
            case "boolean":
                return "BOOLEAN"
            case "null":
                return '"null"'
        return "anything"

    def _string(self, schema: Json) -> str:
        conditions = string_conditions(schema, self._search_pattern, self._cannot_enforce)
        # The rule `string_end` lets a string go on after a quote token inside it, but `conditions` would not check the
        # text after that token. So a string with a pattern or a maximum length must end at its first quote token.
        most = bounds(schema, "minLength", "maxLength")[1]
        end = "quote" if typed(schema.get("pattern"), str) or most is not None else "string_end"
        return f"quote {self._terminal(' & '.join(conditions))} {end}" if conditions else "string"

    def _member_value(self, schema: object) -> str:
        return "member_text" if (rule := self._value(schema)) == "string" else rule

    def _array(self, schema: Json) -> str:
        fewest, most = bounds(schema, "minItems", "maxItems")
        if prefix := typed(schema.get("prefixItems"), list):
            items = [self._value(item) for item in prefix]
            if schema.get("items") and (most is None or most > len(prefix)):
                counts = f"{max(fewest - len(prefix), 0)},{'' if most is None else most - len(prefix)}"
                items[-1] += f' ("," {self._value(schema["items"])}){{{counts}}}'
            return _listed("[", items, "]")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items"))
        more = "" if most == 1 else f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def _object(self, schema: Json) -> str:
        required = {name: None for name in typed(schema.get("required"), list) if isinstance(name, str)}
        properties = required | typed(schema.get("properties"), dict)
        members = [
            (self._rule(f"{_key(name)} {self._member_value(properties[name])}"), name in required)
            for name in sorted_keys(properties)
            if properties[name] is not False
        ]
        if members and not self._forced:
            return self._with_optional_anywhere(members)
        if members:
            return f'"{{" {self._some_of(members)}{"" if required else "?"} "}}"'
        if schema.get("additionalProperties") is False:
            return '"{" "}"'
        member = f"key {self._value(schema.get('additionalProperties'))}"
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _with_optional_anywhere(self, members: list[tuple[str, bool]]) -> str:
        """The rule for an object whose required keys come in order, with optional keys anywhere among them.

        The rule does not stop an optional key from appearing twice. The reply parser rejects such a call afterwards.
        """
        required = [rule for rule, needed in members if needed]
        if len(required) == len(members):
            return _listed("{", required, "}")
        optional = self._rule(either([rule for rule, needed in members if not needed]))
        more = self._rule(f'("," {optional})*')
        if not required:
            return f'"{{" ({optional} {more})? "}}"'
        return _listed(
            "{", [f'({optional} ",")* {required[0]} {more}', *(f"{each} {more}" for each in required[1:])], "}"
        )

    def _some_of(self, members: list[tuple[str, bool]]) -> str:
        """The rule for one or more of an object's `members`, in order, including all the required ones.

        Each member is (its rule, whether it is required). Recursing on halves keeps the rules few and shallow.
        """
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
            names = sorted_keys(value)
            return _listed("{", [f"{_key(name)} {self._constant(value[name])}" for name in names], "}")
        return literal(json.dumps(value))


def _key(name: str) -> str:
    return literal(f"{name}:") if is_bare(name) else f'quote {literal(name)} quote ":"'


def _listed(opener: str, items: list[str], closer: str) -> str:
    return " ".join((literal(opener), ' "," '.join(items), literal(closer)))
