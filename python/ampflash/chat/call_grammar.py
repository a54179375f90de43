"""The grammar of a reply that consists of tool calls."""

import json

from ampflash.chat.conversation import Conversation
from ampflash.chat.gemma_notation import GemmaNotation
from ampflash.chat.lark import either, json_value, literal, token
from ampflash.chat.markup import CallMarkup
from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import RequestError

_NO_ARGUMENTS = {"additionalProperties": False}


def call_rules(conversation: Conversation, markup: CallMarkup, tokenizer: Tokenizer) -> str:
    """Defines `calls`."""
    notation = GemmaNotation(token(tokenizer.token_id(markup.quote))) if markup.quote else None
    before, after = markup.frame
    bodies = []
    for function in conversation.callable_functions:
        head = before.replace("NAME", function.name)
        if (read := markup.head.fullmatch(head + "{")) is None or read[1] != function.name:
            raise RequestError(f"This model cannot write the tool name {json.dumps(function.name):.80}.", "tools")
        schema = function.parameters or _NO_ARGUMENTS
        if notation:
            arguments = notation.arguments(schema)
        else:
            spacing = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
            arguments = json_value(schema | {"type": "object"}, lenient=True, **spacing)
        bodies.append(f"{literal(head)} {arguments}")
    opener, closer = (token(tokenizer.token_id(marker)) for marker in (markup.opener, markup.closer))
    more = f"({literal(markup.separator)} call)*" if conversation.allows_several_calls else ""
    rules = f"calls: call {more}\ncall: {opener} {either(bodies)} {literal(after)} {closer}\n"
    return rules + (notation.rules if notation else "")
