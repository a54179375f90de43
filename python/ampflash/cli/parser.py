"""An argument parser that takes flags in all the forms that vLLM does."""

import argparse
import difflib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from ampflash.cli.help import Help, HelpFormatter
from ampflash.cli.spellings import gather_dotted, with_dashes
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
            from ampflash.checkpoints.files import user_path  # slow to import, like the next
            from ampflash.cli.config_file import file_arguments

            path = user_path(given.pop("config"))
            given = self._read(list(file_arguments(path, self._option_string_actions)), f" in {path}") | given
        return given

    def _read(self, arguments: Sequence[str], place: str = "") -> dict[str, Any]:
        namespace, unknown = self.parse_known_args(gather_dotted([with_dashes(word) for word in arguments]))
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
