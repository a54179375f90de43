"""An argument parser that takes flags in all the forms that vLLM does."""

import argparse
import difflib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from ampflash.cli.help import Help, HelpFormatter
from ampflash.errors import StartupError
from ampflash.version import describe_version


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(describe_version())
        parser.exit()


class Parser(argparse.ArgumentParser):
    """A flag that was not given is absent from the result, so each default is stated once, where it is used."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            add_help=False,
            formatter_class=HelpFormatter,
            **settings,
        )
        self._rare: list[argparse.Action] = []
        self.add_argument("--help", "-h", action=Help, rare=self._rare)
        self._rare.append(self.add_argument("--version", action=_Version, nargs=0, help="show the version"))

    @contextmanager
    def in_brief_only(self, common: Collection[str]) -> Iterator[None]:
        """Of the flags added meanwhile, the short help shows only those that `common` names."""
        first = len(self._actions)
        yield
        self._rare += (action for action in self._actions[first:] if action.dest not in common)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ampflash: error: {message.rstrip('.')}. See `{self.prog} --help`.\n")

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The flags given, by name. The command line wins over the file that --config names."""
        given = self._read(arguments)
        if "config" in given:
            from ampflash.checkpoints.files import user_path  # slow to import

            path = user_path(given.pop("config"))
            given = self._read(list(self._file_arguments(path)), f" in {path}") | given
        return given

    def _read(self, arguments: Sequence[str], place: str = "") -> dict[str, Any]:
        namespace, unknown = self.parse_known_args(_gather_dotted([_with_dashes(word) for word in arguments]))
        if unknown:
            flag = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.8)
            hint = f" Did you mean {close[0]}?" if close else ""
            self.exit(2, f"ampflash: error: {flag}{place} is not understood.{hint} See `{self.prog} --help`.\n")
        given = vars(namespace)
        if "model_argument" in given:
            positional = given.pop("model_argument")
            if given.setdefault("model", positional) != positional:
                self.error(f"two models were named, {positional} and {given['model']}")
        return given

    def _file_arguments(self, path: Path) -> Iterator[str]:
        for key, value in _read_yaml(path).items():
            flag = _with_dashes(f"--{str(key).lstrip('-')}")
            action = self._option_string_actions.get(flag)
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
    import yaml  # only for --config

    from ampflash.checkpoints.files import read_text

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


def _with_dashes(word: str) -> str:
    """--max_model_len is --max-model-len. A value, or a key after a dot, keeps its underscores."""
    if not word.startswith("--"):
        return word
    name = word.partition("=")[0].partition(".")[0]
    return name.replace("_", "-") + word[len(name) :]


def _gather_dotted(arguments: Sequence[str]) -> list[str]:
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
