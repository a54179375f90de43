"""vLLM's other ways to write a flag, turned into the one that argparse knows."""

import json
from collections.abc import Sequence
from typing import Any


def with_dashes(word: str) -> str:
    """--max_model_len is --max-model-len. A value, or a key after a dot, keeps its underscores."""
    if not word.startswith("--"):
        return word
    name = word.partition("=")[0].partition(".")[0]
    return name.replace("_", "-") + word[len(name) :]


def gather_dotted(arguments: Sequence[str]) -> list[str]:
    """Turns `--flag.a 1 --flag.b x` into `--flag={"a": 1, "b": "x"}`."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    words = iter(arguments)
    for word in words:
        name, equals, text = word.partition("=")
        flag, *keys = name.split(".")
        if not (keys and flag.startswith("-") and flag[-1].isalpha()):
            plain.append(word)
            continue
        place = objects.setdefault(flag, {})
        for key in keys[:-1]:
            if not isinstance(place.get(key), dict):
                place[key] = {}
            place = place[key]
        text = text if equals else next(words, "")
        try:
            place[keys[-1]] = json.loads(text)
        except ValueError:
            place[keys[-1]] = text
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]
