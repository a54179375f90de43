"""Turns a JSON schema's `pattern`, which may match anywhere in a string, into a regex for the whole string."""

import re

_ANY = "(?s:.*)"
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def search_pattern(pattern: str) -> str | None:
    """Converts `pattern` to a Lark regex. Returns None if llguidance has no equivalent, as for look-around."""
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
