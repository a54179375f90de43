"""Splits a JSON schema into alternatives that each have a single type."""

from ampflash.chat.json_schema import DEFINITIONS, target_of, type_names, typed
from ampflash.schema import Json

ANY = "any"  # the type given to an alternative whose `type` is missing or unknown
_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "null", "array", "object")}
_TYPES |= {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}
_DROPPED = {
    *("$ref", "allOf", "anyOf", "oneOf", *DEFINITIONS),
    *("description", "title", "default", "examples", "$schema", "$id", "$comment"),
}
# Nested unions give exponentially many alternatives, and references may form a cycle. So the steps spent on a schema
# are limited, both in proportion to its length and by a fixed maximum.
_STEPS_PER_CHARACTER = 4
_MOST_STEPS = 500_000


class Alternatives:
    """Resolves `$ref`, `allOf`, `anyOf` and `oneOf` in subschemas of `root`, but not in their properties or items."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._steps_left = min(1000 + _STEPS_PER_CHARACTER * len(str(root)), _MOST_STEPS)
        # Describes, for error messages, each restriction in the schema that the alternatives leave out.
        self.ignored: list[str] = []

    def of(self, schema: object) -> list[Json]:
        """The alternatives of `schema`, each with a single `type`. A `const` becomes an `enum` of one value."""
        found: list[Json] = []
        # Each entry is an unfinished alternative: its keywords so far, and the schemas still to be merged into them.
        pending: list[tuple[Json, list[object]]] = [({}, [schema])]
        while pending and self._steps_left > 0:
            keywords, (schema, *parts) = pending.pop()
            part = typed(schema, dict)
            parts += self._parts_of(part)
            options = typed(part.get("anyOf"), list)
            copied = len(keywords) + len(typed(keywords.get("properties"), dict)) + len(part)
            self._steps_left -= copied + (1 + len(parts)) * (1 + len(options))
            if self._steps_left <= 0 or schema is False:
                continue
            if (keywords := self._combined(keywords, part)).get("type") == []:
                continue
            if options:
                pending += ((keywords, [option, *parts]) for option in reversed(options))
            elif parts:
                pending.append((keywords, parts))
            else:
                found += _by_type(keywords)
        if self._steps_left > 0:
            return found
        self.ignored.append("many nested unions or references")
        return [{"type": ANY}]

    def _parts_of(self, schema: Json) -> list[object]:
        parts: list[object] = list(typed(schema.get("allOf"), list))
        if isinstance(pointer := schema.get("$ref"), str):
            parts.append(target_of(pointer, self._root))
            self.ignored += [f"`$ref` {pointer!r:.80}"] if parts[-1] is None else []
        return parts + ([{"anyOf": schema["oneOf"]}] if "oneOf" in schema else [])

    def _combined(self, first: Json, second: Json) -> Json:
        """Merges two schemas into one, for values that must fit both."""
        second = {key: value for key, value in second.items() if key not in _DROPPED}
        if second.get("type"):
            second["type"] = [_TYPES.get(name, ANY) for name in type_names(second)]
        else:
            second.pop("type", None)
        both = first | second
        for key in first.keys() & second.keys():
            one, other = first[key], second[key]
            if key == "type":
                both[key] = _common_types(one, other)
            elif key == "required":
                both[key] = typed(one, list) + typed(other, list)
            elif key == "properties":
                one, other = typed(one, dict), typed(other, dict)
                both[key] = one | other | {name: {"allOf": [one[name], other[name]]} for name in one.keys() & other}
            elif one != other:
                self.ignored.append(f"`{key}`, which two parts of its schema set,")
        return both


def _common_types(one: list[str], other: list[str]) -> list[str]:
    def covers(kinds: list[str], kind: str) -> bool:
        return ANY in kinds or kind in kinds or (kind == "integer" and "number" in kinds)

    return [kind for kind in dict.fromkeys(one + other) if covers(one, kind) and covers(other, kind)]


def _by_type(schema: Json) -> list[Json]:
    keywords = {key: value for key, value in schema.items() if key not in ("const", "enum", "nullable")}
    null = [{"type": "null"}] if schema.get("nullable") else []
    if not (values := [schema["const"]] if "const" in schema else typed(schema.get("enum"), list)):
        return [keywords | {"type": kind} for kind in type_names(schema) or [ANY]] + null
    groups: dict[str, list[object]] = {}
    for value in values:
        groups.setdefault(type_names({"const": value})[0], []).append(value)
    return [{"type": kind, "enum": group} for kind, group in groups.items()] + null
