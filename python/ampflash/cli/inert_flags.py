"""Ignores or refuses each flag listed in vllm_flags.py, so that most commands written for vLLM run unedited."""

import argparse
from collections.abc import Iterator
from typing import Any

from ampflash.cli.spellings import typed_value
from ampflash.cli.vllm_flags import INERT_LISTS, INERT_SWITCHES, INERT_VALUES, REFUSED, WHY_INERT
from ampflash.errors import StartupError

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_LIST: dict[str, Any] = {"nargs": "+"}


def add_inert_flags(parser: argparse.ArgumentParser) -> None:
    for entry, settings, _ in _entries():
        parser.add_argument(*f"--{entry.partition('=')[0]}".split("/"), help=argparse.SUPPRESS, **settings)


def take_inert_flags(given: dict[str, Any]) -> str:
    """Removes the ignored flags from `given`, and returns their names for the log. Raises for a refused one."""
    ignored = []
    for entry, _, advice in _entries():
        spellings, _, harmless = entry.partition("=")
        name = spellings.partition("/")[0]
        if (value := given.pop(name.replace("-", "_"), None)) is None:
            continue
        if advice is None:
            why = f" ({WHY_INERT[name]})" if name in WHY_INERT else ""
            ignored.append(f"--{'no-' if value is False else ''}{name}{why}")
        elif value and typed_value(str(value)) not in map(typed_value, harmless.split(",")):
            raise StartupError(f"--{name}{f' {value}' if harmless else ''} is not supported. {advice}")
    return ", ".join(ignored)


def _entries() -> Iterator[tuple[str, dict[str, Any], str | None]]:
    """Yields each flag's entry in vllm_flags.py, its argparse settings, and its advice (None unless it is refused)."""
    for names, settings in ((INERT_SWITCHES, _SWITCH), (INERT_VALUES, {}), (INERT_LISTS, _LIST)):
        yield from ((name, settings, None) for name in names)
    for refused in REFUSED:
        for text, settings in ((refused.switches, _SWITCH), (refused.values, {}), (refused.lists, _LIST)):
            yield from ((name, settings, refused.advice) for name in text.split())
