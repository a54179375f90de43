"""Turns the YAML file that --config names into flags. A value means what it would on the command line."""

import argparse
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from ampflash.checkpoints.files import read_text
from ampflash.cli.spellings import typed_value, with_dashes
from ampflash.errors import StartupError

logger = logging.getLogger(__name__)

_TAG = "tag:yaml.org,2002:"
# Finds a no-break space in indentation or after a key. Text copied from a web page often has them, and YAML does not
# treat them as spaces.
_NO_BREAK_SPACE = re.compile(r"^ *(?:[\w.-]+: ?)?\xa0", re.MULTILINE)
_TRUTH = {**yaml.SafeLoader.bool_values, "1": True, "0": False}


@dataclass(frozen=True)
class Setting:
    place: str  # the file and the line
    words: list[str]  # one `--flag=value` for each value, so that a value with a leading dash is not read as a flag


class _Loader(yaml.SafeLoader):
    """Reads numbers as JSON does. YAML 1.1 would take 0123 as octal, 1:30 as 90, and 2026-01-02 as a date."""


for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(_TAG + _kind, lambda _, node: typed_value(node.value))


def read_settings(path: Path, actions: Mapping[str, argparse.Action]) -> list[Setting]:
    try:
        return list(_settings(path, actions))
    except yaml.MarkedYAMLError as error:
        place = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(f"{path} is not valid YAML{place}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        raise StartupError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None


def _settings(path: Path, actions: Mapping[str, argparse.Action]) -> Iterator[Setting]:
    text = read_text(path)
    if pasted := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, pasted.start()) + 1
        raise StartupError(f"{path}, line {line}: YAML needs a plain space where this line has a no-break space.")
    loader = _Loader(text)
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} holds no flags. It needs lines of the form `flag: value`.")
    loader.flatten_mapping(root)
    seen = set()
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        try:
            flag = with_dashes(f"--{_text(key).lstrip('-')}")
            words = _words(flag, actions.get(flag), node, loader)
        except argparse.ArgumentTypeError as error:
            raise StartupError(f"{place}: {error}.") from None
        if flag in seen:
            logger.warning("%s: %s is set again, and this value wins.", place, flag[2:])
        seen.add(flag)
        yield Setting(place, words)


def _words(flag: str, action: argparse.Action | None, node: yaml.Node, loader: _Loader) -> list[str]:
    if flag == "--config":
        raise argparse.ArgumentTypeError("a file of flags cannot name another")
    if "." in flag:
        return [f"{flag}={json.dumps(loader.construct_document(node))}"]
    if action is None:
        return [flag]  # an unknown flag: the argument parser will refuse it and suggest a known one
    if action.nargs == 0:
        return _switch(flag, action, node)
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if flag == "--api-key":
        _check_keys(items)
    if node.tag == _TAG + "null":
        return []
    if action.nargs == "+":
        return [f"{flag}={_text(item)}" for item in items]
    if flag == "--devices":
        return [f"{flag}={','.join(map(_text, items))}"]
    text = _text(node) if isinstance(node, yaml.ScalarNode) else json.dumps(loader.construct_document(node))
    return [f"{flag}={text}"]


def _switch(flag: str, action: argparse.Action, node: yaml.Node) -> list[str]:
    if (wanted := _TRUTH.get(_text(node).lower())) is None:
        raise argparse.ArgumentTypeError(f"{flag[2:]} must be true or false, not {node.value!r}")
    opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
    return [flag] if wanted else [opposite] * (opposite in action.option_strings)


def _check_keys(items: list[yaml.Node]) -> None:
    """Rejects an `api-key` that has no value, or whose value is an unexpanded variable such as $KEY.

    In `api-key: #abc`, YAML takes `#abc` for a comment, so the server would silently start without a key.
    """
    if not items or any(item.tag == _TAG + "null" for item in items):
        raise argparse.ArgumentTypeError(
            "api-key has no value. Put the key in quotes, or remove the line for a server without a key"
        )
    if any(re.fullmatch(r"\$\{.*\}|\$[A-Z_][A-Z0-9_]*", _text(item)) for item in items):
        raise argparse.ArgumentTypeError(
            "api-key names a variable, and this file expands none. Remove the line, and set VLLM_API_KEY"
        )


def _text(node: yaml.Node) -> str:
    """A scalar's text as it was typed, before YAML gives it a type."""
    if not (isinstance(node, yaml.ScalarNode) and node.tag.startswith(_TAG)):
        raise argparse.ArgumentTypeError("this must be plain text. Put quotes around a value that starts with ! [ or {")
    text: str = node.value
    return text
