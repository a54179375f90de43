"""`ampflash bench`."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from ampflash.cli import values
from ampflash.cli.engine_flags import add_engine_flags, take_engine_options
from ampflash.cli.parser import Parser
from ampflash.cli.process import interruptibly
from ampflash.engine.options import EngineOptions

_CONTEXT = 1024
_ROUNDS = 64
_PLAN_FIELDS = ("budget_bytes", "weight_bytes", "activation_bytes", "cache_bytes", "cache_tokens", "max_model_len")
# Heading, field and format.
_COLUMNS = (
    ("context", "context", ","),
    ("rounds", "rounds", ","),
    ("rows/round", "rows_per_round", ".1f"),
    ("round ms", "round_ms", ".2f"),
    ("tokens/round", "tokens_per_round", ".2f"),
    ("decode tokens/s", "decode_tokens_per_second", ",.1f"),
    ("prefill tokens/s", "prefill_tokens_per_second", ",.0f"),
    ("GB/round", "round_gb", ".2f"),
    ("floor ms", "floor_ms", ".2f"),
)


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="ampflash bench",
        usage="%(prog)s MODEL [flags]",
        description="Times one request's prefill and decoding rounds. With --load-format dummy it needs configs only.",
    )
    add_engine_flags(parser)
    bench = parser.add_argument_group("benchmark").add_argument
    bench(
        "--context",
        type=values.count,
        nargs="+",
        action="extend",
        metavar="N",
        help=f"prompt lengths (default {_CONTEXT})",
    )
    bench("--rounds", type=values.count, metavar="N", help=f"rounds timed at each length (default {_ROUNDS})")
    bench("--temperature", type=float, help="with the model's top-k and top-p (default 0: greedy)")
    bench("--json", action="store_true", help="print JSON in place of the table")
    given = parser.read(arguments)
    options = take_engine_options(given)
    contexts, rounds = given.get("context", [_CONTEXT]), given.get("rounds", _ROUNDS)
    temperature = given.get("temperature", 0.0)
    if min(*contexts, rounds) < 1 or not 0 <= temperature <= 100:
        parser.error("--context and --rounds must be at least 1, and --temperature from 0 to 100")
    report = interruptibly(lambda: _measure(options, contexts, rounds, temperature))
    print(json.dumps(report, indent=2) if given.get("json") else _table(report))


def _measure(options: EngineOptions, contexts: Sequence[int], rounds: int, temperature: float) -> dict[str, Any]:
    from ampflash.engine.resolve import resolve  # slow to import, and neither --help nor a bad flag needs these
    from ampflash.engine.runner import Runner, describe_devices
    from ampflash.engine.timing import time_requests, used_bytes

    resolved = resolve(options)
    samplers = resolved.defaults.model_copy(update={"temperature": temperature})
    random_part = "Random weights" if options.load_format == "dummy" else "Prompts of random tokens"
    with closing(Runner(resolved.spec)) as runner:
        return {
            "model": options.model,
            "drafter": options.speculative_config,
            "device": describe_devices(resolved.spec),
            "temperature": temperature,
            "memory": {field: getattr(runner.plan, field) for field in _PLAN_FIELDS},
            "results": [asdict(timing) for timing in time_requests(runner, contexts, rounds, samplers)],
            "card_used_bytes": used_bytes(resolved.spec.devices),
            "note": f"{random_part} tell nothing of acceptance: with real text, expect other tokens a round.",
        }


def _table(report: dict[str, Any]) -> str:
    memory = report["memory"]
    gib = {field.removesuffix("_bytes"): f"{memory[field] / 2**30:.2f}" for field in _PLAN_FIELDS[:4]}
    columns = [column for column in _COLUMNS if report["results"][0][column[1]] is not None]
    rows = [
        "  ".join(f"{result[field]:>{len(heading)}{form}}" for heading, field, form in columns)
        for result in report["results"]
    ]
    used = f" In use on the card: {used_bytes / 2**30:.2f} GiB." if (used_bytes := report["card_used_bytes"]) else ""
    return "\n".join(
        [
            f"{report['model']} on {report['device']}, temperature {report['temperature']:g}",
            f"GiB a rank: {gib['weight']} weights, {gib['activation']} activations, {gib['cache']} cache, "
            f"of {gib['budget']}. Longest context: {memory['max_model_len']:,} tokens.{used}",
            "",
            "  ".join(heading for heading, _, _ in columns),
            *rows,
            "",
            report["note"],
        ]
    )
