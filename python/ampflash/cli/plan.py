"""`ampflash plan`: shows how the model would use memory, without loading it."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ampflash.cli import values
from ampflash.cli.engine_flags import add_engine_flags, take_engine_options
from ampflash.cli.parser import Parser
from ampflash.cli.server_flags import tolerate_server_flags
from ampflash.cli.server_options import server_options
from ampflash.errors import StartupError
from ampflash.options import EngineOptions

if TYPE_CHECKING:
    from ampflash.startup.configure import ConfiguredModel

logger = logging.getLogger(__name__)

_RTX_3090_BYTES = 24_126 * 2**20  # the total memory that CUDA reports for this 24 GB card
_SIZES = {
    "budget_bytes": "can use",
    "weight_bytes": "weights",
    "activation_bytes": "activations",
    "cache_bytes": "KV cache",
}
_COUNTS = ("cache_tokens", "max_model_len", "max_running", "concurrency", "short_concurrency", "state_bytes")


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="ampflash plan",
        usage="%(prog)s MODEL [flags]",
        description="Says what fits on these cards, from the configs or a GGUF file's header alone. No weights are "
        "downloaded or loaded. It refuses what `serve` would refuse.",
    )
    plan = parser.add_argument_group("plan").add_argument
    plan(
        "--card-memory",
        type=values.size,
        metavar="SIZE",
        help="plan for an idle card of this size a rank (default: this machine's cards, else RTX 3090s)",
    )
    plan("--json", action="store_true", help="print JSON in place of the table")
    add_engine_flags(parser)
    tolerate_server_flags(parser)
    given = parser.read(arguments)
    options = take_engine_options(given)
    server_options(given, options.model)  # only to refuse the server flags that `serve` would refuse
    if not 0 < given.get("card_memory", 1) <= 2**44:
        parser.error("--card-memory must be a size such as 24126MiB")
    report = _plan(options, given.get("card_memory", 0))
    print(json.dumps(report, indent=2) if given.get("json") else _table(report))


def _plan(options: EngineOptions, card_bytes: int) -> dict[str, Any]:
    from ampflash.engine.advice import note_limits  # slow to import, and neither --help nor a bad flag needs these
    from ampflash.startup.configure import configure, configure_here
    from ampflash.startup.devices import check_placement, describe_devices, visible_cards
    from ampflash.startup.short_context import with_useful_context

    check_placement(options)
    ranks = options.tensor_parallel_size
    if not card_bytes and (options.device == "cpu" or visible_cards(options)[0]):
        configured = configure_here(options)
        place = f"{describe_devices(configured.spec)}, with the memory that is free now"
    else:
        if options.device == "cpu":
            raise StartupError("--card-memory plans for cards, so it does not go with --device cpu. Leave one out.")
        if len(set(options.devices or range(ranks))) < ranks:
            raise StartupError("A plan for imagined cards gives each rank its own. Leave out --devices.")
        cards = f"{ranks} idle {'card' if card_bytes else 'RTX 3090'}{'s' if ranks > 1 else ''}"
        reason = "" if card_bytes else ", as this machine has no CUDA card"
        card_bytes = card_bytes or _RTX_3090_BYTES
        place = f"{cards} of {card_bytes / 2**30:.3g} GiB{reason}"
        configured = configure(options, tuple(range(ranks)))
    configured = _checked_as_by_serve(configured, options)
    configured = replace(configured, spec=with_useful_context(configured.spec, options, card_bytes))
    try:
        plan = configured.plan(card_bytes)
    except StartupError as error:
        raise StartupError(f"On {place}: {error}") from None
    note_limits(configured.spec, plan)
    return {
        "model": configured.source.name,
        "drafter": configured.drafter.source.name if configured.drafter else None,
        "device": place,
        "model_positions": configured.spec.target.max_positions,
        "memory": {field: getattr(plan, field) for field in (*_SIZES, *_COUNTS)},
    }


def _checked_as_by_serve(configured: ConfiguredModel, options: EngineOptions) -> ConfiguredModel:
    """Validates the options and the model's files as `serve` would, without downloading weights.

    Missing weights are only a warning, since a user may run `plan` to decide whether to download them.
    """
    from ampflash.startup.prepare import prepare_without_weights

    source = configured.source
    configs_only = not (source.from_hub or source.has_weights())
    chat_flags = (options.tokenizer, options.chat_template, options.reasoning_parser, options.tool_call_parser)
    model = prepare_without_weights(configured, options, need_tokenizer=not configs_only or any(chat_flags))
    if model.tokenizer is None:
        logger.warning("%s has no tokenizer, which `serve` will need.", source.name)
    if options.load_format == "dummy":
        return configured
    for each in (source, *([configured.drafter.source] if configured.drafter else [])):
        if not (each.from_hub or each.has_weights()):
            lack = "is truncated, and lacks" if each.for_planning() else "has no"
            logger.warning("%s %s weights, which `serve` will need.", each.name, lack)
    return replace(configured, spec=configured.with_weights_at_hand())


def _table(report: dict[str, Any]) -> str:
    memory = report["memory"]
    drafter = f" with {report['drafter']}" if report["drafter"] else ""
    state = (
        f"Every request takes {memory['state_bytes'] / 2**20:.0f} MiB a rank for its recurrent state, "
        f"so the cache holds at most {memory['short_concurrency']} short ones."
    )
    return "\n".join(
        [
            f"{report['model']}{drafter}",
            f"Planned from the configs for {report['device']}.",
            "",
            "GiB a rank",
            *(f"  {name:<12}{memory[field] / 2**30:7.2f}" for field, name in _SIZES.items()),
            "",
            f"Context: {memory['max_model_len']:,} of the model's {report['model_positions']:,} tokens. "
            f"The cache holds {memory['concurrency']:.2f} requests of that length.",
            *([state] if memory["state_bytes"] else []),
        ]
    )
