"""The notation of values in Gemma-4's tool calls. It is like JSON, but keys are unquoted and sorted.

Strings are not escaped, and are delimited by a special quote token.
"""

import json
import re

from ampflash.chat.formats.gemma4.tokens import QUOTE
from ampflash.schema import Json

_KEY_WORD = r"""[^\s:,{}\[\]"'=]+"""
BARE_KEY = rf"{_KEY_WORD}( +{_KEY_WORD})*"  # keys that do not match this must be quoted
_BARE_KEY = re.compile(BARE_KEY)


def is_bare(key: str) -> bool:
    return _BARE_KEY.fullmatch(key) is not None


def sorted_keys(fields: Json) -> list[str]:
    return sorted(fields, key=lambda key: str(key).lower())


def write_key(out: list[str], key: str, *, quoted: bool = False) -> None:
    out += (key, ":") if is_bare(key) and not quoted else (QUOTE, key, QUOTE, ":")


def write_value(out: list[str], value: object, *, quoted_keys: bool = False) -> None:
    if isinstance(value, str):
        out += (QUOTE, value, QUOTE)
    elif isinstance(value, dict):
        out.append("{")
        for index, key in enumerate(sorted_keys(value)):
            out.append("," if index else "")
            write_key(out, str(key), quoted=quoted_keys)
            write_value(out, value[key], quoted_keys=quoted_keys)
        out.append("}")
    elif isinstance(value, list | tuple):
        out.append("[")
        for index, item in enumerate(value):
            out.append("," if index else "")
            write_value(out, item, quoted_keys=quoted_keys)
        out.append("]")
    else:
        out.append(json.dumps(value, default=str))
