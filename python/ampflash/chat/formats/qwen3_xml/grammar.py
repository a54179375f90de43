"""The grammars of Qwen's XML tool calls.

llguidance's lexer takes the longest match and never backs up, so a terminal for a string alone would run on into the
closing tag. One terminal therefore covers the string, its closing tag and the "<" of the next tag.
"""

import json
import re
from collections.abc import Sequence
from functools import cache

from ampflash.cancellation import stop_if_abandoned
from ampflash.chat.alternatives import ANY
from ampflash.chat.conversation import Function
from ampflash.chat.formats import qwen3
from ampflash.chat.formats.qwen3_xml.notation import INNER_CLOSER, INNER_OPENER, NAME
from ampflash.chat.formats.qwen3_xml.value_types import SPELLINGS, ParameterTypes
from ampflash.chat.json_schema import NO_ARGUMENTS, UNENFORCED_KEYWORDS, standalone, typed
from ampflash.chat.lark import (
    NUMBER_RULES,
    cannot_enforce,
    check_size,
    either,
    json_value,
    literal,
    token,
    writable_name,
)
from ampflash.chat.patterns import search_pattern, string_conditions
from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import RequestError
from ampflash.schema import Json

_MOST_IN_ANY_ORDER = 64  # parameters; llguidance has only 64 bits to record which of them the model has written
# LINES matches the lines of a string value, which may contain whole nested parameters (INNER_PARAMETER). Outside those,
# a line `</parameter>` ends the value if the next line starts with "<", and is otherwise part of the value.
# NO_TAG matches text without a parameter tag. One negated regex would say the same, but is slow with a `maxLength`.
_COMMON_RULES = rf"""
{NUMBER_RULES}
LINE: /[^\n]*\n/
CLOSING_LINE: "</parameter>\n"
PLAIN_LINE: LINE & ~/{INNER_OPENER}/ & ~CLOSING_LINE
INNER_PARAMETER: /{INNER_OPENER}/ (LINE & ~/{INNER_CLOSER}/)* /{INNER_CLOSER}/
LINES: (PLAIN_LINE | INNER_PARAMETER | CLOSING_LINE (PLAIN_LINE & ~/<(?s:.*)/))*
NO_TAG: /[^<]*/ ("<" (/[^<]*/ & ~/\/?parameter[=> ][^<]*/))*
VALUE_END: "\n</parameter>\n<"
CALL_END: "/function>\n"
ANY_KEY: "parameter=" /{NAME}/ ">\n"
"""


def forced_grammar(functions: Sequence[Function], tokenizer: Tokenizer) -> str:
    rules = _Rules()
    calls = either([rules.call(function, lead=literal("\n")) for function in functions])
    return f"body: {calls} {token(tokenizer.token_id(qwen3.CALLS.closer))}\n{rules.text}"


def free_grammar(functions: Sequence[Function], tokenizer: Tokenizer) -> str | None:
    """The grammar of a tool call that `tool_choice` does not force, or None if no function is strict."""
    if not (strict := [function for function in functions if function.strict]):
        return None
    rules = _Rules()
    calls = either([rules.call(function, lead=r"/\s*/") for function in strict])
    unchecked = rf"~(/\s*/ {either(list(map(_tag, strict)))} /(?s:.*)/)"
    return f"{qwen3.call_or_prose(calls, unchecked, tokenizer)}\n{rules.text}"


def _tag(function: Function) -> str:
    return literal(f"<function={writable_name(function.name, NAME)}>")


class _Rules:
    """Collects the Lark rules for several functions. Equal parameters share a rule."""

    def __init__(self) -> None:
        self._lines = [_COMMON_RULES]
        self._names: dict[str, str] = {}
        self._search_pattern = cache(search_pattern)
        self._function = Function(name="-")
        self._types = ParameterTypes({})

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def call(self, function: Function, lead: str) -> str:
        """The Lark expression for a call of `function`, between the call's opening and closing tokens.

        `lead` matches the white space before `<function=NAME>`.
        """
        stop_if_abandoned()
        schema = function.parameters or NO_ARGUMENTS
        check_size(schema)
        self._function, self._types = function, ParameterTypes(schema)
        variants = [self._arguments(variant) for variant in self._types.variants]
        for what in self._types.alternatives.ignored:
            self._cannot_enforce(what)
        head = self._define("T", rf'{lead} {_tag(function)} "\n<"')
        return f"{head} {either(variants or ['CALL_END'])}"

    def _define(self, prefix: str, body: str) -> str:
        """Defines `body` as a rule (`prefix` "r") or a terminal ("T"), unless it already is, and returns its name."""
        if prefix + body not in self._names:
            self._names[prefix + body] = name = f"{prefix}{len(self._lines)}"
            self._lines.append(f"{name}: {body}")
        return self._names[prefix + body]

    def _cannot_enforce(self, what: str) -> None:
        if self._function.strict:
            raise cannot_enforce(what)

    def _check_keywords(self, schema: Json) -> None:
        for keyword in filter(schema.get, UNENFORCED_KEYWORDS):
            self._cannot_enforce(f"`{keyword}`")

    def _arguments(self, schema: Json) -> str:
        self._check_keywords(schema)
        others = schema.get("additionalProperties")
        required = {name: others or {} for name in typed(schema.get("required"), list) if isinstance(name, str)}
        properties = required | typed(schema.get("properties"), dict)
        if not properties:
            value = self._value("", others)
            return f"(ANY_KEY {value})* CALL_END" if value else "CALL_END"
        members = {}
        for name, each in properties.items():
            if re.fullmatch(NAME, name) and (value := self._value(name, each)):
                key = literal(f"parameter={name}>\n")
                members[name] = f"{key} {value}"
            elif name in required:
                raise RequestError(f"This model cannot write the required parameter {json.dumps(name):.80}.", "tools")
        if len(members) > _MOST_IN_ANY_ORDER:
            in_order = (member if name in required else f"({member})?" for name, member in members.items())
            return self._define("r", f"{' '.join(in_order)} CALL_END")
        return self._each_once(list(members.values()), len(required))

    def _each_once(self, members: list[str], required: int) -> str:
        """The rule for `members` in any order, each at most once. `members[:required]` must all appear."""
        name = f"r{len(self._lines)}"
        options = [f"{each} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(members)]
        options.append(f"CALL_END %if is_ones([0:{required}])" if required else "CALL_END")
        self._lines.append(f"{name}::_ : {' | '.join(options)}")
        return f"{name}::0x0" if members else "CALL_END"

    def _value(self, key: str, schema: object) -> str | None:
        """The rule for a value and its closing tag, or None if no value fits the schema."""
        options, choices = [], []
        for branch in self._types.alternatives.of(schema):
            if branch["type"] not in ("string", ANY):
                options.append(f"{self._json(branch)} VALUE_END")
            elif "enum" in branch:
                choices += branch["enum"]
            else:
                options.append(
                    self._string(branch, self._types.of(key).kinds if branch["type"] != ANY else frozenset())
                )
        if choices:
            texts = either(list(map(literal, choices)))
            options.append(self._define("T", f"({texts}{' & NO_TAG' * ('parameter' in texts)}) VALUE_END"))
        return self._define("r", either(options)) if options else None

    def _string(self, schema: Json, kinds: frozenset[str]) -> str:
        """The terminal for a string value and its closing tag.

        `kinds` holds all the types that the parameter may have. Values are not quoted, so the terminal excludes texts
        that would be parsed as another of those types, such as 3 if integers are allowed.
        """
        self._check_keywords(schema)
        spellings = "|".join(SPELLINGS[kind] for kind in sorted(kinds - {"string"}))
        others = [rf"((/.*/ & ~/{spellings}/) /(\n(?s:.*))?/)"] if spellings else []
        if conditions := string_conditions(schema, self._search_pattern, self._cannot_enforce):
            # Intersecting LINES with `conditions` is too slow in llguidance. So the simpler NO_TAG is used, although it
            # forbids any parameter tag inside the value.
            return self._define("T", f"({' & '.join([*conditions, *others, 'NO_TAG'])}) VALUE_END")
        return self._define("T", f'({" & ".join(["LINES", *others])}) CLOSING_LINE "<"')

    def _json(self, schema: Json) -> str:
        kind = schema["type"]
        if kind in ("null", "boolean"):
            values = schema.get("enum") or ([None] if kind == "null" else [True, False])
            return either([literal(spell(value)) for value in values for spell in (json.dumps, str)])
        if kind in ("integer", "number") and len(schema) == 1:
            return str(kind).upper()
        schema = standalone(schema, self._function.parameters or {}, self._cannot_enforce)
        return self._define("r", json_value(schema, lenient=not self._function.strict, **qwen3.JSON_SPACING))
