"""The grammars of Gemma-4's tool calls."""

from collections.abc import Sequence

from ampflash.chat.conversation import Function
from ampflash.chat.formats.gemma4 import tokens
from ampflash.chat.formats.gemma4.notation import BARE_KEY, is_bare
from ampflash.chat.formats.gemma4.schema_rules import SchemaRules
from ampflash.chat.json_schema import NO_ARGUMENTS, type_names, typed
from ampflash.chat.lark import either, literal, token, writable_name
from ampflash.chat.tokenizer import Tokenizer

NAME = r"[^\s{}()]+( +[^\s{}()]+)*"
_MOST_TEXT_KEYS = 2048

# The grammar of Gemma's tool-call arguments, such as {key:value}, without any schema. It is lenient on purpose, and
# constrains only the function's name, the keys and each value's start. In particular, it does not force a comma after a
# value: what looks like a string's end may be a quote inside it, and a forced comma would cut the string short. So the
# rule `astray` accepts any text after a value. If that makes the call malformed, the client gets it as plain text.
_NOTATION = rf"""
members: (member (COMMA member)* COMMA?)? END_OBJECT
member: KEY value | odd_member
odd_member: (WORDS (quote | /[,{{}}\[\]]/) | BLANKS? quote) rest
value: (text | SCALAR | /\s*\{{/ members | /\s*\[/ (value (COMMA value)* COMMA?)? /\s*\]/) astray?
text: BLANKS? quote ANY (quote | closer)
astray: (/\s*[^\s,}}\]]/ | BLANKS? quote) rest
rest: ANY (quote ANY)* closer
KEY: WORDS ":"
WORDS: /\s*{BARE_KEY}\s*/
SCALAR: /\s*[-0-9tfn][^,}}\]]*/
COMMA: /\s*,/
END_OBJECT: /\s*\}}/
BLANKS: /\s+/
ANY: /(?s:.*)/
ANY_HEAD: /call:[^\s{{}}()\[\],"'=]+\{{/
"""
# A variant of `members` for functions with string parameters. After the name of such a parameter (TEXT_KEY), the value
# must start with Gemma's quote token, or with the "n" of null.
_TYPED_MEMBERS = r"""
typed_members: (typed_member (COMMA typed_member)* COMMA?)? END_OBJECT
typed_member: TEXT_KEY (text | /\s*n[^,}\]]*/) astray? | OTHER_KEY value | odd_member
OTHER_KEY: KEY & ~TEXT_KEY
"""


def forced_grammar(functions: Sequence[Function], tokenizer: Tokenizer) -> str:
    calls, rules = _held_to_schemas(functions, forced=True)
    return "\n".join([f"body: {either(calls)}", rules, _token_rules(tokenizer)])


def free_grammar(functions: Sequence[Function], tokenizer: Tokenizer) -> str:
    """The grammar of a tool call that `tool_choice` does not force.

    It allows names that are not in `functions`. If the model calls an unknown function, the client can then tell it so,
    whereas a forced name would run a function that the model did not mean.
    """
    strict = [function for function in functions if function.strict]
    loose = [function for function in functions if not function.strict]
    calls, schema_rules = _held_to_schemas(strict, forced=False)
    rules = [_NOTATION, schema_rules, _token_rules(tokenizer)]
    with_types = [function for function in loose if _properties(function)] if (keys := _text_keys(loose)) else []
    if with_types:
        calls.append("TYPED_HEAD typed_members rest")
        text_key = rf'TEXT_KEY: /\s*/ {either(list(map(literal, keys)))} /\s*/ ":"'
        rules += (_TYPED_MEMBERS, text_key, f"TYPED_HEAD: {_heads(with_types)}")
    any_head = f"(ANY_HEAD | {_heads(loose)})" if loose else "ANY_HEAD"
    rules.append(f"OTHER_HEAD: {any_head}" + (f" & ~{_heads(strict + with_types)}" if strict or with_types else ""))
    return "\n".join([f"body: {either([*calls, 'OTHER_HEAD members rest'])}", *rules])


def _held_to_schemas(functions: Sequence[Function], *, forced: bool) -> tuple[list[str], str]:
    rules = SchemaRules(forced=forced)
    calls = [
        f"{_head(function)} {rules.arguments(function.parameters or NO_ARGUMENTS, strict=function.strict)} closer"
        for function in functions
    ]
    return calls, rules.rules


def _token_rules(tokenizer: Tokenizer) -> str:
    return f"quote: {token(tokenizer.token_id(tokens.QUOTE))}\ncloser: {token(tokenizer.token_id(tokens.END_CALL))}"


def _head(function: Function, brace: str = "") -> str:
    return literal(f"call:{writable_name(function.name, NAME)}{brace}")


def _heads(functions: Sequence[Function]) -> str:
    return either([_head(function, "{") for function in functions])


def _properties(function: Function) -> dict[str, object]:
    return dict(typed((function.parameters or {}).get("properties"), dict))


def _text_keys(functions: Sequence[Function]) -> list[str]:
    """The names of parameters that are strings in every function that has them.

    The grammar uses this one list for all functions, since a list per function would make it much larger.
    """
    is_text: dict[str, bool] = {}
    for function in functions:
        for name, schema in _properties(function).items():
            branches = typed(typed(schema, dict).get("anyOf"), list) or [schema]
            kinds = {kind for branch in branches for kind in type_names(typed(branch, dict)) or ["any"]}
            is_text[name] = is_text.get(name, True) and kinds - {"null"} == {"string"}
    return [name for name, text in is_text.items() if text and is_bare(name)][:_MOST_TEXT_KEYS]
