"""An argument parser that takes flags in all the forms that vLLM does."""

import argparse
import difflib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NoReturn

from ampflash.cli.help import Help, HelpFormatter
from ampflash.cli.spellings import split_dotted
from ampflash.version import describe_version


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(describe_version())
        parser.exit()


@dataclass
class _Flags:
    """The flags read from the command line, or from a config file."""

    whole: dict[str, Any] = field(default_factory=dict)
    dotted: list[dict[str, Any]] = field(default_factory=list)  # one entry for each `--flag.key VALUE` argument


class Parser(argparse.ArgumentParser):
    """An argument parser that omits unset flags from its result, so that the options' own defaults apply."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            add_help=False,
            formatter_class=HelpFormatter,
            **settings,
        )
        self._place = ""  # the config file and line being read, as a prefix for error messages
        self._rare: list[argparse.Action] = []
        self.add_argument("--help", "-h", action=Help, rare=self._rare)
        self._rare.append(self.add_argument("--version", action=_Version, nargs=0, help="show the version"))

    @contextmanager
    def in_brief_only(self, common: Collection[str]) -> Iterator[None]:
        """Of the flags added inside this block, the short help shows only those that `common` names."""
        first = len(self._actions)
        yield
        self._rare += (action for action in self._actions[first:] if action.dest not in common)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ampflash: error: {self._place}{message.rstrip('.')}. See `{self.prog} --help`.\n")

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Returns the flags that were given, by name. The command line wins over the file that --config names.

        As in vLLM, a repeated JSON flag replaces its earlier value. Given both `--flag JSON` and `--flag.key VALUE`,
        the key is merged into the JSON, whereas vLLM would drop the JSON.
        """
        typed = self._read(arguments)
        stored = self._read_file(typed.whole.pop("config")) if "config" in typed.whole else _Flags()
        if not (stored.whole or stored.dotted or typed.dotted):
            return typed.whole
        from ampflash.checkpoints.files import merged  # slow to import

        kept = {name: value for name, value in stored.whole.items() if name not in typed.whole}
        return reduce(merged, [*stored.dotted, typed.whole, *typed.dotted], kept)

    def _read_file(self, name: str) -> _Flags:
        from ampflash.checkpoints.files import user_path  # both are slow to import
        from ampflash.cli.config_file import read_settings

        flags = _Flags()
        for setting in read_settings(user_path(name), self._option_string_actions):
            self._place = f"{setting.place}: "
            for index, word in enumerate(setting.words):
                read = self._read([word])
                flags.dotted += read.dotted
                flags.whole |= {key: flags.whole[key] + value if index else value for key, value in read.whole.items()}
        self._place = ""
        return flags

    def _read(self, arguments: Sequence[str]) -> _Flags:
        try:
            plain, dotted = split_dotted(arguments, self._option_string_actions)
        except argparse.ArgumentTypeError as error:
            self.error(str(error))
        return _Flags(self._parse(plain), [self._parse([word]) for word in dotted])

    def _parse(self, words: Sequence[str]) -> dict[str, Any]:
        namespace, unknown = self.parse_known_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(flag.partition(".")[0], self._option_string_actions, n=1, cutoff=0.8)
            hint = f" Did you mean {close[0]}?" if close else ""
            self.exit(2, f"ampflash: error: {self._place}{flag} is not understood.{hint} See `{self.prog} --help`.\n")
        given = vars(namespace)
        if "model_argument" in given:
            positional = given.pop("model_argument")
            if given.setdefault("model", positional) != positional:
                self.error(f"two models were named, {positional} and {given['model']}")
        return given
