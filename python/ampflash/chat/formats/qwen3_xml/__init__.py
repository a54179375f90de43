"""The chat format of Qwen3.5, its successors and Qwen3-Coder. Prompts come from the model's own template.

It is Qwen3's format, except that XML-like tags stand between the <tool_call> tokens, in place of JSON.
"""

import re

from ampflash.chat.formats import chatml, qwen3
from ampflash.chat.formats.qwen3_xml import grammar, notation
from ampflash.chat.formats.qwen3_xml.arguments import XmlArguments
from ampflash.chat.markup import CallMarkup, ChatFormat, Markup

CALLS = CallMarkup(
    qwen3.CALLS.opener,
    qwen3.CALLS.closer,
    head=re.compile(rf"\s*<function=({notation.NAME})>"),
    arguments=lambda name, functions: XmlArguments(functions.get(name)),
    forced_grammar=grammar.forced_grammar,
    free_grammar=grammar.free_grammar,
    separator="\n",
    partial_head=re.compile(rf"\s*(<function={notation.NAME}|{notation.any_start_of('<function=')})\Z"),
    start_without_opener="<",
    continues_call=notation.continues_call,
)
FORMAT = ChatFormat(
    template_signature=re.compile(r"(?s)<function=.*<parameter="),
    families=("qwen3_5",),
    markup=Markup(qwen3.REASONING, CALLS),
    own_writer=chatml.own_writer,
)
