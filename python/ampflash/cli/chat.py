"""`ampflash chat`: a chat in the terminal."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ampflash.cli import values
from ampflash.cli.engine_flags import add_engine_flags, take_engine_options
from ampflash.cli.parser import Parser
from ampflash.cli.process import interruptibly
from ampflash.cli.remote_flags import Remote, add_remote_flags, remote_of
from ampflash.terminal.partner import Partner, Settings
from ampflash.terminal.session import Session

_SERVER_FLAGS = set(Remote._fields)


def main(arguments: Sequence[str]) -> None:
    parser = _build_parser()
    given = parser.read(arguments)
    settings = Settings(**{name: given.pop(name, None) for name in ("temperature", "max_tokens", "thinking")})
    system_prompt, question = given.pop("system_prompt", None), given.pop("quick", None)
    if not 0 <= (settings.temperature or 0) <= 100 or (settings.max_tokens is not None and settings.max_tokens < 1):
        parser.error("--temperature must be from 0 to 100, and --max-tokens at least 1")
    if strays := sorted(given.keys() & _SERVER_FLAGS if "model" in given else given.keys() - _SERVER_FLAGS):
        use = "talking to a server, so name no MODEL" if "model" in given else "loading a model here, so name a MODEL"
        parser.error(f"--{strays[0].replace('_', '-')} is for {use}")
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    if question is None and not (sys.stdin and sys.stdin.isatty()):
        question = sys.stdin.read().removesuffix("\n") if sys.stdin else ""
    if question is not None and not question.strip():
        parser.error("the message is empty. Pipe one in, pass --quick MESSAGE, or use a terminal")
    with closing(_find_partner(given)) as partner:
        session = Session(partner, settings, system_prompt)
        if question is None:
            session.converse()
        else:
            session.ask(question)


def _build_parser() -> Parser:
    parser = Parser(
        prog="ampflash chat",
        usage="%(prog)s [MODEL] [flags]",
        description="Chats with a running server, or loads MODEL itself. Piped input is one message. "
        "Answers go to standard output, and reasoning to standard error.",
        conflict_handler="resolve",  # -q means --quick here, as in vLLM, and not --quantization
    )
    chat = parser.add_argument_group("chat").add_argument
    add_remote_flags(parser.add_argument_group("server, without MODEL"))
    add_engine_flags(parser, common=("model_argument", "speculative_config", "tensor_parallel_size"))
    chat("--quick", "-q", type=values.message, metavar="MESSAGE", help="answer this and leave")
    chat("--system-prompt", type=values.message, metavar="TEXT", help="comes before the first message")
    chat("--thinking", action=argparse.BooleanOptionalAction, help="reason first (default: the model's way)")
    chat("--temperature", type=float, metavar="T", help="0: greedy (default: the model's)")
    chat("--max-tokens", type=values.count, metavar="N", help="in a reply (default: all that fit)")
    return parser


def _find_partner(given: dict[str, Any]) -> Partner:
    if "model" in given:
        options = take_engine_options({"max_num_seqs": 1} | given)
        from ampflash.terminal.local import LocalPartner  # slow to import, and chatting with a server needs no engine

        return interruptibly(lambda: LocalPartner(options))
    from ampflash.terminal.remote import RemotePartner  # slow to import

    server = remote_of(given)
    return RemotePartner(server.url, server.model_name, server.api_key)
