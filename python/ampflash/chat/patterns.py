"""Turns a JSON schema's rules for a string into regexes for the whole string."""

import re
from collections.abc import Callable

from ampflash.chat.json_schema import bounds, typed
from ampflash.schema import Json

_ANY = "(?s:.*)"
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def string_conditions(
    schema: Json, to_regex: Callable[[str], str | None], on_unenforced: Callable[[str], None]
) -> list[str]:
    """The Lark regexes that a string must all match: one for its length limits, and one for its `pattern`.

    `to_regex` is `search_pattern`, wrapped in the caller's cache.
    """
    fewest, most = bounds(schema, "minLength", "maxLength")
    conditions = [f"/(?s:.){{{fewest},{'' if most is None else most}}}/"] if fewest or most is not None else []
    if pattern := typed(schema.get("pattern"), str):
        if regex := to_regex(pattern):
            conditions.append(regex)
        else:
            on_unenforced(f"`pattern` {pattern!r:.80}")
    return conditions


def search_pattern(pattern: str) -> str | None:
    """Converts `pattern`, which may match anywhere in a string, to a Lark regex for the whole string.

    Returns None if Lark cannot express it, as with look-around.
    """
    from llguidance import LLMatcher, regex_to_lark  # imported late: only requests with a grammar need it

    branches: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(token)
    whole = "|".join(map(_unanchored, branches))
    # The argument "dw" limits \d and \w to ASCII. JSON Schema uses JavaScript's regexes, where they match only ASCII.
    regex = "/" + regex_to_lark(whole, "dw").replace("\0", r"\x00") + "/"
    return None if LLMatcher.validate_grammar(f"start: {regex}") else regex


def _unanchored(tokens: list[str]) -> str:
    at_start, at_end = tokens[:1] == ["^"], tokens[-1:] == ["$"]
    inner = "".join(tokens[at_start : len(tokens) - at_end])
    return f"{'' if at_start else _ANY}(?:{inner}){'' if at_end else _ANY}"
