"""Writes a tool's declaration in a Gemma-4 prompt.

JSON Schema keywords that Gemma's format cannot express are appended to the tool's or parameter's description as text.
"""

import re

from ampflash.chat.conversation import Function
from ampflash.chat.formats.gemma4 import tokens
from ampflash.chat.formats.gemma4.notation import sorted_keys, write_key, write_value
from ampflash.chat.json_schema import agree, inlined, type_names, typed, with_all_descriptions
from ampflash.chat.notes import as_text
from ampflash.schema import Json

_UNIONS = ("anyOf", "oneOf")
_FOR_VALIDATORS = ("$schema", "$id", "$comment")


def write_declaration(out: list[str], function: Function) -> None:
    schema = _simplified(inlined(function.parameters or {}))
    properties = _of_all_branches(schema)
    required = typed(schema.get("required"), list)
    rest = _unsaid(schema, ("description", "type", "properties", "required"), function.name)
    texts = dict.fromkeys(filter(None, (function.description, typed(schema.get("description"), str))))
    out += (tokens.TOOL, f"declaration:{function.name}{{description:")
    write_value(out, _annotated("\n".join(texts), rest))
    if function.parameters:
        out.append(",parameters:{")
        if properties:
            _write_properties(out, properties)
            out.append(",")
        if required:
            _write_field(out, "required", required)
            out.append(",")
        _write_field(out, "type", "OBJECT")
        out.append("}")
    if function.response is not None:
        result = inlined(function.response)
        about = _annotated(typed(result.get("description"), str), _unsaid(result, ("description", "type"), ""))
        out.append(",response:")
        write_value(
            out, {"type": str(result.get("type", "object")).upper()} | ({"description": about} if about else {})
        )
    out += ("}", tokens.END_TOOL)


def _of_all_branches(schema: Json) -> Json:
    """Returns the schema's own properties together with those of its `anyOf` and `oneOf` branches.

    Gemma's format declares one flat list of parameters, and cannot express a choice between several lists.
    """
    branches = [_simplified(branch) for union in _UNIONS for branch in typed(schema.get(union), list)]
    properties: Json = dict(typed(schema.get("properties"), dict))
    options: dict[str, dict[str, object]] = {}
    for branch in branches:
        for name, option in typed(branch.get("properties"), dict).items():
            options.setdefault(name, {})[str(option)] = option
    return {name: {"anyOf": list(each.values())} for name, each in options.items()} | properties


def _write_field(out: list[str], key: str, value: object) -> None:
    write_key(out, key)
    write_value(out, value, quoted_keys=True)


def _write_properties(out: list[str], properties: Json) -> None:
    out.append("properties:{")
    for index, name in enumerate(sorted_keys(properties)):
        out.append("," if index else "")
        write_key(out, name)
        _write_property(out, name, _simplified(properties[name]))
    out.append("}")


def _write_property(out: list[str], name: str, schema: Json) -> None:
    kinds = [kind.upper() for kind in type_names(schema)] or _types_of_branches(schema)
    fields: Json = {}  # keys are added in the order in which Google's template writes them
    if "STRING" in kinds and typed(schema.get("enum"), list):
        fields["enum"] = schema["enum"]
    if "ARRAY" in kinds and typed(schema.get("items"), dict):
        fields["items"] = schema["items"]
    if schema.get("nullable"):
        fields["nullable"] = True
    if "OBJECT" in kinds:
        fields["properties"] = typed(schema.get("properties"), dict)
        if typed(schema.get("required"), list):
            fields["required"] = schema["required"]
    if kinds:
        fields["type"] = kinds[0] if len(kinds) == 1 else kinds
    rest = _unsaid(schema, ("description", "nullable", *fields), name)
    text = schema.get("description") or ""
    if description := _annotated(text if isinstance(text, str) else as_text(text), rest):
        fields = {"description": description} | fields
    _write_schema(out, fields, nested=False)


def _write_items(out: list[str], items: Json) -> None:
    """Writes an array's `items` schema. Keywords are kept as they are, except that unions are simplified."""
    schema = _simplified(items) if items.keys() & {*_UNIONS, "allOf"} else items
    fields = {key: schema[key] for key in sorted_keys(schema) if schema[key] is not None}
    if "type" in fields:
        kinds = [kind.upper() for kind in type_names(schema)]
        fields["type"] = kinds[0] if isinstance(fields["type"], str) and kinds else kinds
    _write_schema(out, fields, nested=True)


def _write_schema(out: list[str], fields: Json, *, nested: bool) -> None:
    out.append("{")
    for index, (key, value) in enumerate(fields.items()):
        out.append("," if index else "")
        if key == "properties":
            _write_properties(out, typed(value, dict))
        elif key == "items" and not nested:
            out.append("items:")
            _write_items(out, value)
        else:
            _write_field(out, key, value)
    out.append("}")


def _simplified(given: object) -> Json:
    """An equivalent schema that uses `nullable` and `enum` in place of unions and `const` where possible."""
    schema = dict(given) if isinstance(given, dict) else {} if given is True else {"schema": given}
    if (parts := [_simplified(part) for part in typed(schema.get("allOf"), list)]) and agree([*parts, schema]):
        del schema["allOf"]
        schema = with_all_descriptions(*parts, schema)
    for union in _UNIONS:
        if branches := [_simplified(branch) for branch in typed(schema.get(union), list)]:
            others = [branch for branch in branches if branch != {"type": "null"}] or branches
            del schema[union]
            schema |= {"nullable": True} if len(others) < len(branches) else {}
            if all(each.keys() <= {"type", "enum"} and typed(each.get("enum"), list) for each in others):
                others = [{"enum": [value for each in others for value in each["enum"]]}]
            single = len(others) == 1 and agree([*others, schema])
            schema = with_all_descriptions(*others, schema) if single else schema | {union: others}
    if "const" in schema and "enum" not in schema:
        schema["enum"] = [schema.pop("const")]
    if "null" in (kinds := type_names(schema)) and len(kinds) > 1:
        schema |= {"nullable": True, "type": [kind for kind in kinds if kind != "null"]}
    return schema


def _types_of_branches(schema: Json) -> list[str]:
    branches = [typed(each, dict) for key in (*_UNIONS, "allOf") for each in typed(schema.get(key), list)]
    kinds = list(map(type_names, branches))
    return list(dict.fromkeys(kind.upper() for each in kinds for kind in each)) if all(kinds) else []


def _unsaid(schema: Json, said: tuple[str, ...], name: str) -> Json:
    """The schema's keywords that would tell the model something and have not been written yet.

    `said` lists the keywords already written. `name` names the function or parameter that the schema describes.
    """

    def is_news(key: str, value: object) -> bool:
        if key in _UNIONS and isinstance(value, list):
            return any(typed(branch, dict).keys() != {"type"} for branch in value)
        if key == "title":  # a generated title usually just repeats `name`, and is then left out
            return _letters(str(value)) not in (_letters(name), _letters(name) + "arguments")
        if key in ("additionalProperties", "items", "properties", "required"):
            return bool(value) and value is not True
        return key not in _FOR_VALIDATORS

    return {key: value for key, value in schema.items() if key not in said and is_news(key, value)}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _annotated(description: str, keywords: Json) -> str:
    return f"{description} ({as_text(keywords)[1:-1]})".removeprefix(" ") if keywords else description
