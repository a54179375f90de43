"""Helpers for the JSON schemas that clients send. They tolerate unknown and malformed keywords."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from ampflash.schema import Json

MAX_SCHEMA_DEPTH = 64
DEFINITIONS = ("$defs", "definitions")
NO_ARGUMENTS = {"additionalProperties": False}
# Inlining `$ref`s may grow a schema by at most this factor. Nested references could otherwise grow it exponentially.
_MOST_GROWTH = 8
_MERGEABLE = ("properties", "required", "description", "title")
_DATA_KEYWORDS = ("const", "default", "enum", "examples")  # keywords whose values are data, not schemas
_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")  # keywords that map names to schemas
# Keywords that the grammars of tool calls do not enforce.
UNENFORCED_KEYWORDS = (
    *("not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas"),
)
_MOST_COUNTED = 4096  # length bounds on strings and arrays above this are ignored, as too costly to enforce


def typed(value: Any, kind: type) -> Any:
    """Returns `value` if it is a `kind`, and otherwise an empty `kind`."""
    return value if isinstance(value, kind) else kind()


def bounds(schema: Json, lower: str, upper: str) -> tuple[int, int | None]:
    """The (minimum, maximum) length that `schema` sets with the keywords named `lower` and `upper`."""
    fewest, most = (n if type(n) is int and 0 <= n <= _MOST_COUNTED else None for n in map(schema.get, (lower, upper)))
    return fewest or 0, None if most is None else max(most, fewest or 0)


def target_of(pointer: str, root: Json) -> object:
    """The part of `root` that a JSON pointer names, or None if the pointer is malformed or dangling."""
    place: Any = root if pointer == "#" or pointer.startswith("#/") else None
    for step in unquote(pointer).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        try:
            place = place[int(step) if isinstance(place, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
    return place


def merged(*schemas: Json) -> Json:
    """Merges schemas as `allOf` does, except that the last schema wins a conflict over a keyword or a property."""
    result = {key: value for each in schemas for key, value in each.items()}
    if properties := {name: value for each in schemas for name, value in typed(each.get("properties"), dict).items()}:
        result["properties"] = properties
    names = (name for each in schemas for name in typed(each.get("required"), list) if isinstance(name, str))
    if required := list(dict.fromkeys(names)):
        result["required"] = required
    return result


def agree(schemas: list[Json]) -> bool:
    """Whether the schemas can be merged without a conflict."""
    seen: dict[object, object] = {}
    for schema in schemas:
        keywords = [(key, value) for key, value in schema.items() if key not in _MERGEABLE]
        properties = [(("property", name), each) for name, each in typed(schema.get("properties"), dict).items()]
        if any(seen.setdefault(key, value) != value for key, value in (*keywords, *properties)):
            return False
    return True


def type_names(schema: Json) -> list[str]:
    """The schema's type names in lower case. Without `type`, they are inferred from other keywords, or else empty."""
    kinds = schema.get("type")
    if not kinds:
        values = [schema["const"]] if "const" in schema else typed(schema.get("enum"), list)
        is_array = "items" in schema or "prefixItems" in schema
        kinds = list(map(_type_of, values)) or ["object"] * ("properties" in schema) or ["array"] * is_array
    return list(dict.fromkeys(str(kind).lower() for kind in (kinds if isinstance(kinds, list) else [kinds])))


def _type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def standalone(part: Json, root: Json, on_dangling: Callable[[str], None]) -> Json:
    """Makes a part of the schema `root` a schema of its own, with all that it refers to under `$defs`."""
    numbers: dict[str, int] = {}
    targets: list[object] = []

    def copy(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return list(map(copy, schema)) if isinstance(schema, list) else schema
        result = with_subschemas({key: schema[key] for key in schema if key not in (*DEFINITIONS, "$id")}, copy)
        if not isinstance(pointer := result.pop("$ref", None), str):
            return result
        if (target := target_of(pointer, root)) is None:
            on_dangling(f"`$ref` {pointer!r:.80}")
            return result
        if numbers.setdefault(pointer, len(numbers)) == len(targets):
            targets.append(target)
        return result | {"$ref": f"#/$defs/{numbers[pointer]}"}

    whole: Json = copy(part)
    # `copy` appends to `targets` during this loop, and those entries are copied too.
    definitions = {str(number): copy(target) for number, target in enumerate(targets)}
    return whole | {"$defs": definitions} if definitions else whole


def with_subschemas(schema: Json, change: Callable[[Any], Any]) -> Json:
    """A copy of `schema` with `change` applied to each keyword's schema, or list of schemas."""
    result = {}
    for key, value in schema.items():
        if key in _MAP_KEYWORDS + DEFINITIONS and isinstance(value, dict):
            result[key] = {name: change(each) for name, each in value.items()}
        else:
            result[key] = value if key in _DATA_KEYWORDS else change(value)
    return result


def inlined(root: Json) -> Json:
    """Replaces each `$ref` by its target, and drops the definitions (`$defs`).

    A `$ref` stays if it is recursive or dangling, or would make the schema too large. The definitions then stay too.
    """
    inliner = _Inliner(root)
    schema: Json = inliner.copy({key: value for key, value in root.items() if key not in DEFINITIONS}, ("#",), 0)
    return schema | {key: root[key] for key in DEFINITIONS if key in root and inliner.kept_references}


class _Inliner:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._sizes: dict[int, int] = {}
        self._room = _MOST_GROWTH * self._size(root)
        self.kept_references = False

    def copy(self, schema: Any, inside: tuple[str, ...], depth: int) -> Any:
        if isinstance(schema, list):
            return [self.copy(each, inside, depth + 1) for each in schema]
        if not isinstance(schema, dict):
            return schema
        result = {}
        for key, value in schema.items():
            if key in _MAP_KEYWORDS and isinstance(value, dict):
                result[key] = {name: self.copy(each, inside, depth + 2) for name, each in value.items()}
            else:
                result[key] = value if key in _DATA_KEYWORDS else self.copy(value, inside, depth + 1)
        pointer = result.get("$ref")
        if not isinstance(pointer, str):
            return result
        if not isinstance(target := target_of(pointer, self._root), dict):
            self.kept_references = True
            return result
        if pointer in inside or depth > MAX_SCHEMA_DEPTH or self._size(target) > self._room:
            self.kept_references = True
            return result | ({"type": kind} if isinstance(kind := target.get("type"), str) else {})
        self._room -= self._size(target)
        del result["$ref"]
        return with_all_descriptions(self.copy(target, (*inside, pointer), depth + 1), result)

    def _size(self, schema: Json) -> int:
        if id(schema) not in self._sizes:
            self._sizes[id(schema)] = len(str(schema))
        return self._sizes[id(schema)]


def with_all_descriptions(*schemas: Json) -> Json:
    """Like `merged`, but joins the schemas' descriptions instead of keeping only the last one."""
    texts = dict.fromkeys(text for each in reversed(schemas) if (text := typed(each.get("description"), str)))
    return merged(*schemas) | ({"description": "\n".join(texts)} if texts else {})
