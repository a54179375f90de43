"""`ampflash doctor`: checks the machine and the model."""

import logging
import sys
from collections.abc import Sequence
from itertools import chain

from ampflash.cli import values
from ampflash.cli.engine_flags import add_engine_flags, take_engine_options
from ampflash.cli.parser import Parser
from ampflash.cli.server_flags import tolerate_server_flags

_MAX_TOKENS = 128


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="ampflash doctor",
        usage="%(prog)s [MODEL] [flags]",
        description="Checks the driver, the cards, their power limits and links, and the kernels. Given a model and "
        "serve's flags, it also checks speculation and measures each lossy option. The exit status is 1 if a check "
        "fails.",
    )
    doctor = parser.add_argument_group("doctor").add_argument
    doctor("--max-tokens", type=values.count, metavar="N", help=f"in each of a model's replies (default {_MAX_TOKENS})")
    add_engine_flags(parser)
    tolerate_server_flags(parser)
    given = parser.read(arguments)
    max_tokens, has_model = given.get("max_tokens", _MAX_TOKENS), "model" in given
    if not 2 <= max_tokens <= 2**16:
        parser.error("--max-tokens must be from 2 to 65,536")
    if "speculative_config" in given and not has_model:
        parser.error("--speculative-config needs a model")
    if not logging.getLogger("ampflash").isEnabledFor(logging.DEBUG):
        logging.disable(logging.WARNING)  # the report is meant to be shared, and the log may name private paths
    options = take_engine_options({"model": "none", "tensor_parallel_size": len(given.get("devices", "0"))} | given)

    from ampflash.doctor.examination import examine_machine, examine_model  # slow to import
    from ampflash.doctor.report import print_report
    from ampflash.startup.devices import check_placement

    check_placement(options)
    if not print_report(chain(examine_machine(options), examine_model(options, max_tokens) if has_model else ())):
        sys.exit(1)
