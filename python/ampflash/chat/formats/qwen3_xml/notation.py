"""Where each value ends in the XML notation of Qwen's tool calls:

    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>

Nothing in a value is escaped. So a value ends only at a line `</parameter>` that the next parameter or the call's end
follows, and that closes no `<parameter>` tag within the value.
"""

import re
from collections.abc import Container

# The reply parser and the call grammar share these three, so they must be valid for both Python's and Rust's regexes.
NAME = r"[^<>\n]+"
# A line that opens a parameter within a value: in this notation, or as an unindented element of ordinary XML.
INNER_OPENER = r"(?:(?:[^\n]*<\/parameter>)?[ \t]*<parameter=[^<>\n]*|<parameter(?: [^<>\n]*[^<>\n\/])?)>[ \t]*\n"
INNER_CLOSER = r"[^\n]*<\/parameter>[ \t]*\n"

_LINE = r"[^\n]*\n"
_INNER_PARAMETER = rf"{INNER_OPENER}(?:(?!{INNER_CLOSER}){_LINE})*{INNER_CLOSER}"
_VALUE = re.compile(
    rf"\n((?:{_INNER_PARAMETER}|(?!{INNER_OPENER}){_LINE})*?)</parameter>\n(?:<parameter=({NAME})>|</function>\s*\Z)"
)
_LOOSE_END = re.compile(r"(?:(?:\n[ \t]*)?</parameter>(?:\s*</function>)?|\n</function>)(?:\s*</tool_call>)?\s*\Z")
_LOOSE_BREAK = re.compile(rf"(?:(?:\n[ \t]*)?(</parameter>)\s*|\n)<parameter=({NAME})>")
_TAG = re.compile(r"<(?:function=|parameter=|/parameter>)")

Values = list[tuple[str, str]]  # each parameter's name and text


def any_start_of(*texts: str) -> str:
    """A regex for every prefix of the texts, from the empty one to the whole."""
    return "|".join(dict.fromkeys(re.escape(text[:length]) for text in texts for length in range(len(text) + 1)))


def exact_values(key: str, text: str) -> Values | None:
    """Reads the rest of a call, from after the tag of the parameter `key`. None unless it follows the notation."""
    values, start = [], 0
    while found := _VALUE.match(text, start):
        values.append((key, found[1].removesuffix("\n")))
        if found[2] is None:
            return values
        key, start = found[2], found.end()
    return None


def loose_values(key: str, text: str, declared: Container[str]) -> Values | None:
    """Like `exact_values`, but forgives other white space between the tags, and a missing closing tag.

    Returns None if a value holds a tag, since the call then has more than one reading.
    """
    if not (end := _LOOSE_END.search(text)):
        return None
    pieces = _LOOSE_BREAK.split(text[: end.start()])
    texts, closers, keys = pieces[::3], pieces[1::3], pieces[2::3]
    if any(map(_TAG.search, texts)) or not all(
        tag or name in declared for tag, name in zip(closers, keys, strict=True)
    ):
        return None
    return [(name, value.removeprefix("\n")) for name, value in zip([key, *keys], texts, strict=True)]
