"""Turns the YAML file that --config names into a command line."""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from ampflash.checkpoints.files import read_text
from ampflash.cli.spellings import with_dashes
from ampflash.errors import StartupError


def file_arguments(path: Path, actions: Mapping[str, argparse.Action]) -> Iterator[str]:
    for key, value in _read_yaml(path).items():
        flag = with_dashes(f"--{str(key).lstrip('-')}")
        action = actions.get(flag)
        if value is None:
            continue
        if action is not None and action.nargs == 0:
            if not isinstance(value, bool):
                raise StartupError(f"{path}: {key} must be true or false, not {value!r}.")
            if value:
                yield flag
        elif isinstance(value, list) and action is not None and action.nargs == "+":
            yield from (flag, *map(str, value))
        elif isinstance(value, list) and flag == "--devices":
            yield f"{flag}={','.join(map(str, value))}"
        else:
            yield f"{flag}={json.dumps(value, default=str) if isinstance(value, dict | list) else value}"


def _read_yaml(path: Path) -> dict[object, object]:
    try:
        content = yaml.safe_load(read_text(path))
    except yaml.MarkedYAMLError as error:
        place = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(f"{path} is not valid YAML{place}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise StartupError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} holds no flags. It needs lines of the form `flag: value`.")
    return content
