"""Implements --help, which lists the common flags.

As in vLLM, --help=all lists every flag, and --help=WORD lists the flags that mention WORD.
"""

import argparse
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

_MORE = "--help=all lists every flag, and --help=WORD those about WORD."


class HelpFormatter(argparse.HelpFormatter):
    def __init__(self, prog: str, **settings: Any) -> None:
        super().__init__(prog, max_help_position=36, **settings)
        # Widen the column of names. argparse sizes it without counting the subcommands' indentation, so a long
        # subcommand would not fit, and its description would move to the next line.
        self._action_max_length = 12

    def _format_action_invocation(self, action: argparse.Action) -> str:
        """Prints a flag's metavar once, not after each of its spellings."""
        if not action.option_strings or action.nargs == 0:
            return super()._format_action_invocation(action)
        return f"{', '.join(action.option_strings)} {self._format_args(action, action.dest.upper())}"


class Help(argparse.Action):
    def __init__(
        self, option_strings: Sequence[str], dest: str, rare: Collection[argparse.Action], **_: object
    ) -> None:
        super().__init__(option_strings, dest, nargs="?", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        self._rare = rare

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: object, values: object, option_string: object = None
    ) -> NoReturn:
        listed = [action for action in parser._actions if action.help != argparse.SUPPRESS]
        if values != "all":
            shown = _about(str(values), parser) if values else []
            shown = shown or [action for action in listed if action not in self._rare]
            for action in listed:
                action.help = action.help if action in shown else argparse.SUPPRESS
            parser.epilog = parser.epilog or _MORE
        parser.print_help()
        parser.exit()


def _about(word: str, parser: argparse.ArgumentParser) -> list[argparse.Action]:
    word = word.lower().replace("_", "-")
    return [
        action
        for group in parser._action_groups
        for action in group._group_actions
        if action.help != argparse.SUPPRESS and word in f"{group.title} {action.option_strings} {action.help}".lower()
    ]
