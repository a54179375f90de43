"""Rewrites the flag spellings that vLLM accepts, such as --max_model_len and --flag.key, into ones argparse knows."""

import json
import re
from argparse import ArgumentTypeError
from collections.abc import Container, Sequence

_FLAG_NAME = re.compile(r"--[\w-]+(?=[=.]|$)")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def with_dashes(word: str) -> str:
    """Normalises a flag: --max_model_len becomes --max-model-len. Values and dotted keys keep their underscores."""
    name = _FLAG_NAME.match(word)
    return name[0].replace("_", "-") + word[name.end() :] if name else word


def split_dotted(arguments: Sequence[str], flags: Container[str]) -> tuple[list[str], list[str]]:
    """Returns the ordinary arguments, and separately each `--flag.a.b 1` rewritten as `--flag={"a": {"b": 1}}`."""
    plain: list[str] = []
    dotted: list[str] = []
    words = map(with_dashes, arguments)
    for word in words:
        name, equals, text = word.partition("=")
        flag, *keys = name.split(".")
        if not (keys and flag in flags):
            plain.append(word)
            continue
        if not equals and (text := next(words, "--")).startswith("--"):
            raise ArgumentTypeError(f"{name} needs a value")
        value = typed_value(text)
        for key in reversed(keys):
            value = {key: value}
        dotted.append(f"{flag}={json.dumps(value)}")
    return plain, dotted


def typed_value(text: str) -> object:
    """Parses `text` as JSON, or as True, False or None. Any other text is returned unchanged.

    Python's spellings are accepted because "False", if left as a string, would count as true in a chat template.
    """
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_CONSTANTS.get(text, text)
