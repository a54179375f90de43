"""`ampflash serve`: runs the HTTP server."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ampflash.api.options import ServerOptions
from ampflash.api.port import claim_port
from ampflash.cli.engine_flags import add_engine_flags, take_engine_options
from ampflash.cli.parser import Parser
from ampflash.cli.process import interruptibly
from ampflash.cli.server_flags import add_server_flags
from ampflash.cli.server_options import server_options

if TYPE_CHECKING:
    from ampflash.generation.generator import Generator
    from ampflash.options import EngineOptions

logger = logging.getLogger(__name__)


def build_parser(prog: str = "ampflash serve") -> Parser:
    parser = Parser(
        prog=prog,
        usage="%(prog)s MODEL [flags]",
        description="Serves a model over HTTP. Flags have vLLM's names and meanings. Many more of vLLM's are "
        "accepted and have no effect; a log line names those given.",
    )
    add_engine_flags(parser)
    add_server_flags(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    run(build_parser().read(arguments))


def run(given: dict[str, Any], on_ready: Callable[[str, ServerOptions, Generator], None] | None = None) -> None:
    """Loads the model and serves it. `on_ready` is called with the URL once the server is listening."""
    logger.info("non-default args: %s", given | dict.fromkeys(given.keys() & {"api_key", "hf_token"}, "***"))
    given = dict(given)
    engine = take_engine_options(given)
    options = server_options(given, engine.model)

    def announce(url: str) -> None:
        access = "an API key is required" if options.api_key else "no API key is required"
        logger.info("Application startup complete. Serving %s at %s (%s).", options.served_model_name[0], url, access)
        if on_ready is not None:
            on_ready(url, options, generator)

    with claim_port(options) as listener:
        generator = _load(engine)
        with closing(generator.runner):
            from ampflash.api.server import serve

            serve(generator, options, listener, announce)


def _load(engine: EngineOptions) -> Generator:
    """Loads the model. The imports are here because they are slow, and neither --help nor a bad flag needs them.

    To save time, the slowest imports run while another thread is in native code that has released the GIL.
    """
    from ampflash.startup.devices import visible_cards

    if engine.device != "cpu":
        interruptibly(lambda: visible_cards(engine), meanwhile=lambda: import_module("ampflash.generation.generator"))
    from ampflash.generation.generator import Generator
    from ampflash.startup.prepare import prepare

    prepared = interruptibly(lambda: prepare(engine, need_tokenizer=True))
    return interruptibly(lambda: Generator(engine, prepared), meanwhile=lambda: import_module("ampflash.api.server"))
