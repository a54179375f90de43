"""Qwen3's chat format, with Hermes-style JSON tool calls. Prompts come from the model's own template."""

import json
import re
from collections.abc import Sequence

from ampflash.chat.arguments import JsonArguments
from ampflash.chat.conversation import Function
from ampflash.chat.formats import chatml
from ampflash.chat.json_schema import NO_ARGUMENTS
from ampflash.chat.lark import either, json_value, literal, token, writable_name
from ampflash.chat.markup import CallMarkup, ChatFormat, Markup, ReasoningMarkup
from ampflash.chat.tokenizer import Tokenizer

# llguidance's options for a call's JSON: the only white space allowed is one space after a comma or a colon.
JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_BEFORE_NAME, _AFTER_NAME, _END = '{"name": "', '", "arguments": ', "}\n"
_NAME = r'[^"\\\x00-\x1f]+'


def call_or_prose(calls: str, unchecked: str, tokenizer: Tokenizer) -> str:
    """The grammar rule `body`, for what follows a call's opening token when `tool_choice` forces no call.

    `calls` is a Lark expression for the calls of strict functions. But the model may call another function, or only
    mention the opening token in prose. So the rule also allows any text that matches the Lark regex `unchecked`, up to
    the next marker (a token that opens or closes reasoning or a call) or the reply's end.
    """
    ids = map(tokenizer.token_id, Markup(REASONING, CALLS).markers)
    markers = either([token(each) for each in ids if each is not None])
    return (
        f"body: {calls} {token(tokenizer.token_id(_CLOSER))} | UNCHECKED? {markers}?\n"
        f"UNCHECKED: /(?s:.+)/ & ({unchecked})"
    )


def _forced_grammar(functions: Sequence[Function], tokenizer: Tokenizer) -> str:
    calls = either([f"{_head(function)} {_arguments(function)}" for function in functions])
    return rf'body: "\n" {calls} {token(tokenizer.token_id(_CLOSER))}'


def _free_grammar(functions: Sequence[Function], tokenizer: Tokenizer) -> str | None:
    """The grammar of a tool call that `tool_choice` does not force, or None if no function is strict.

    Only strict functions are held to their schemas. Any other function's arguments may be any text, and if they are not
    valid JSON, the client gets the call as plain text.
    """
    if not (strict := [function for function in functions if function.strict]):
        return None
    calls = either([f"HEAD{index} {_arguments(function)}" for index, function in enumerate(strict)])
    heads = [rf"HEAD{index}: /\s*/ {_head(function)}" for index, function in enumerate(strict)]
    other_head = f"({literal(_BEFORE_NAME)} /{_NAME}/ {literal(_AFTER_NAME)}) & ~{either(list(map(_head, strict)))}"
    unchecked = rf"~/\s*\{{(?s:.*)/ | /\s*/ ({other_head}) /(?s:.*)/"
    return "\n".join([call_or_prose(calls, unchecked, tokenizer), *heads])


def _head(function: Function) -> str:
    return literal(_BEFORE_NAME + writable_name(function.name, _NAME) + _AFTER_NAME)


def _arguments(function: Function) -> str:
    schema = (function.parameters or NO_ARGUMENTS) | {"type": "object"}
    return f"{json_value(schema, lenient=not function.strict, **JSON_SPACING)} {literal(_END)}"


def _call_in_another_order(body: str) -> tuple[str, str] | None:
    try:
        call = json.loads(body)
        name, arguments = call["name"], call.get("arguments") or call.get("parameters") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    complete = call.keys() <= {"name", "arguments", "parameters", "type", "id"}
    usable = complete and isinstance(name, str) and name.isprintable() and name and isinstance(arguments, dict)
    return (name, json.dumps(arguments)[1:]) if usable else None


REASONING = ReasoningMarkup("<think>", "</think>", gap="\n\n", quotable=True)
CALLS = CallMarkup(
    _OPENER,
    _CLOSER,
    head=re.compile(rf'\s*\{{\s*"name"\s*:\s*"({_NAME})"\s*,\s*"arguments"\s*:\s*\{{'),
    arguments=lambda *_: JsonArguments(re.compile(r"[\s}]*")),
    recover=_call_in_another_order,
    forced_grammar=_forced_grammar,
    free_grammar=_free_grammar,
    separator="\n",
    partial_head=re.compile(r"\s*(\{|\Z)"),
)
FORMAT = ChatFormat(
    template_signature=re.compile(r"<\|im_start\|>|<tool_call>|</think>"),
    families=("qwen3", "llama"),  # Llama fine-tunes with reasoning or tools mostly use this format
    markup=Markup(REASONING, CALLS),
    own_writer=chatml.own_writer,
)
