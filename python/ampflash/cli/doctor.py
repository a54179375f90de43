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
    doctor("--long", action="store_true", help="also measure perplexity, KL and recall at the full context; slow")
    doctor("--text", metavar="FILE", help="the same, on a plain text of your own")
    add_engine_flags(parser)
    tolerate_server_flags(parser)
    given = parser.read(arguments)
    max_tokens, has_model = given.get("max_tokens", _MAX_TOKENS), "model" in given
    if not 2 <= max_tokens <= 2**16:
        parser.error("--max-tokens must be from 2 to 65,536")
    for name in ("speculative_config", "long", "text"):
        if name in given and not has_model:
            parser.error(f"--{name.replace('_', '-')} needs a model")
    at_length, text_path = "long" in given or "text" in given, given.get("text")
    if not logging.getLogger("ampflash").isEnabledFor(logging.DEBUG):
        logging.disable(logging.WARNING)  # the report is meant to be shared, and the log may name private paths
    # The options need a model, and one rank for each of --devices. Supply both, so that the user need not.
    implied = {"model": "none", "tensor_parallel_size": len(given.get("devices", (0,)))}
    options = take_engine_options(implied | given)

    from ampflash.checkpoints.files import user_path  # these imports are slow
    from ampflash.doctor.examination import examine_machine, examine_model
    from ampflash.doctor.long_context.text_file import read_text_file
    from ampflash.doctor.report import print_report
    from ampflash.startup.devices import check_placement

    check_placement(options)
    own_text = None if text_path is None else read_text_file(user_path(text_path))
    of_model = examine_model(options, max_tokens, at_length, own_text) if has_model else ()
    if not print_report(chain(examine_machine(options), of_model)):
        sys.exit(1)
