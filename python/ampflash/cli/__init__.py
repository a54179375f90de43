"""The `ampflash` command."""

import sys
from collections.abc import Sequence
from importlib import import_module

from ampflash.cli.parser import Parser
from ampflash.cli.process import run_command

_COMMANDS = {
    "serve": "serve a model over HTTP, with vLLM's flags and API",
    "chat": "talk to a server or a model in the terminal",
    "connect": "print a coding agent's settings for a running server",
    "doctor": "check this machine, and a model on it",
    "plan": "say what fits on these cards, from the configs alone",
    "bench": "time decoding rounds and prefill on this machine",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = Parser(
        prog="ampflash",
        description="Gemma-4 and Qwen3.5 with speculative decoding on Ampere GPUs.",
        epilog="`ampflash COMMAND --help` lists a command's flags, and `ampflash --version` the version.",
    )
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)

    def dispatch() -> None:
        # Import only the chosen command's module, which parses the remaining arguments itself.
        command = parser.parse_args(arguments[:1] or ["--help"]).command
        import_module(f"ampflash.cli.{command}").main(arguments[1:])

    return run_command(dispatch)
