"""Where each value ends in the XML notation of Qwen's tool calls:

    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>

Nothing in a value is escaped, so a value may itself contain such tags. It ends only at a line `</parameter>` that is
followed by the next parameter or by the call's end, and that closes no `<parameter>` tag opened within the value. If
tags within values make it unclear where a value ends, the call is rejected, and the client gets it as plain text.
"""

import re
from collections.abc import Collection, Sequence

# The reply parser and the call grammar share these three, so they must be valid for both Python's and Rust's regexes.
NAME = r"[^<>\n]+"
# A line inside a value that opens a nested parameter: `<parameter=KEY>`, or an unindented `<parameter name="KEY">`.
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
_PARAMETER_TAG = re.compile(r"<parameter=|</parameter>")
_QUOTED_CALL = re.compile(
    rf"<function={NAME}>\s*(?:<parameter={NAME}>(?:(?!{_PARAMETER_TAG.pattern})(?s:.))*</parameter>\s*)*</function>"
)
_CALL_START = rf"(?:\n|<tool_call>)\s?<function={NAME}>(?=\s*(?:<parameter=|</function>))"
_CALL_BOUNDARY = re.compile(rf"({_CALL_START})|(</function>)|</parameter>(?=\s*(?:<parameter=|</function>))")

Values = list[tuple[str, str]]  # each parameter's name and text


def any_start_of(*texts: str) -> str:
    """A regex for every prefix of the texts, from the empty one to the whole."""
    return "|".join(dict.fromkeys(re.escape(text[:length]) for text in texts for length in range(len(text) + 1)))


def sole_reading(keys: Sequence[str], text: str, declared: Collection[str]) -> Values | None:
    """Parses the rest of a call. Returns None if it is malformed or ambiguous.

    `keys` are the names of the call's parameters so far, and `text` is all that follows the opening tag of `keys[-1]`.
    `declared` are the parameter names in the function's schema.
    """
    exact, loose = exact_values(keys[-1], text), _loose_values(keys[-1], text, declared)
    if (values := exact or loose) is None or loose not in (None, values):
        return None
    names = [*keys[:-1], *(name for name, _ in values)]
    texts = [""] * (len(keys) - 1) + [value for _, value in values]
    return None if len(set(names)) < len(names) or _is_ambiguous(names, texts, declared) else values


def exact_values(key: str, text: str) -> Values | None:
    """Reads the rest of a call, from after the tag of the parameter `key`. None unless it follows the notation."""
    if not text.rstrip().endswith("</function>"):  # a quick check before the slow regex below
        return None
    values, start = [], 0
    while found := _VALUE.match(text, start):
        values.append((key, found[1].removesuffix("\n")))
        if found[2] is None:
            return values
        key, start = found[2], found.end()
    return None


def continues_call(text: str) -> bool:
    """Whether `text`, the text after a call's apparent end, has a `</parameter>` outside any new `<function=...>`.

    If so, that apparent end was probably text inside one of the call's values.
    """
    depth = 0
    for starts_call, ends_call in _CALL_BOUNDARY.findall(text):
        if starts_call or ends_call:
            depth = depth + 1 if starts_call else max(depth - 1, 0)
        elif not depth:
            return True
    return False


def _loose_values(key: str, text: str, declared: Collection[str]) -> Values | None:
    """Like `exact_values`, but forgives other white space between the tags, and a missing closing tag.

    Returns None if a value holds a tag, since the call then has more than one reading.
    """
    if not (end := _LOOSE_END.search(text)):
        return None
    pieces = _LOOSE_BREAK.split(text[: end.start()])
    texts, closers, keys = pieces[::3], pieces[1::3], pieces[2::3]
    known = (name in declared or (closer and not declared) for closer, name in zip(closers, keys, strict=True))
    if any(map(_TAG.search, texts)) or not all(known):
        return None
    return [(name, value.removeprefix("\n")) for name, value in zip([key, *keys], texts, strict=True)]


def _is_ambiguous(names: Sequence[str], texts: Sequence[str], declared: Collection[str]) -> bool:
    """Whether tags inside the values `texts` suggest that the model meant other parameters than `names`."""
    if declared and not all(name in declared for name in names[1:]) and any(map(_TAG.search, texts)):
        return True  # the undeclared parameter's tag may really be text in the value before it
    left_open, earlier = False, set()
    for name, whole in zip(names, texts, strict=True):
        earlier.add(name)
        text = _QUOTED_CALL.sub("-", whole)
        if any(key not in earlier and (key in declared or not declared) for _, key in _LOOSE_BREAK.findall(text)):
            return True  # the value may have swallowed a real parameter
        if text.endswith("\n</parameter>") and "<parameter" not in text:
            return True  # the model may have closed the value twice
        if "\n</parameter>\n</function>" in text and "<function=" not in text:
            return True  # the model may have tried to end the call inside this value, but the grammar forbade it
        if tags := _PARAMETER_TAG.findall(text):
            if left_open and tags[0] == "</parameter>":
                return True  # an earlier value opened a tag that this one closes, so the two may really be one value
            left_open |= tags[-1] == "<parameter="
    return False
