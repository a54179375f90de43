"""`ampflash bench`: measures the engine's speed."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from ampflash.cli import values
from ampflash.cli.engine_flags import add_engine_flags, take_engine_options
from ampflash.cli.parser import Parser
from ampflash.cli.process import interruptibly
from ampflash.cli.server_flags import tolerate_server_flags
from ampflash.options import EngineOptions

_CONTEXT = 1024
_ROUNDS = 64
_ANSWER_TOKENS_PER_ROUND = 8
_PLAN_FIELDS = ("budget_bytes", "weight_bytes", "activation_bytes", "cache_bytes", "cache_tokens", "max_model_len")
# For each column of the table: (heading, key in a result, format spec).
_COLUMNS = (
    ("answer", "answer", ""),
    ("tokens", "tokens", ","),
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
        description="Times one request's prefill and decoding rounds, then two real answers. With "
        "--load-format dummy it needs configs only.",
    )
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
    bench("--rows", type=int, metavar="N", help="of a tree in those rounds (default: as in the longest chain)")
    bench("--temperature", type=float, help="with the model's top-k and top-p (default 0: greedy)")
    bench("--json", action="store_true", help="print JSON in place of the table")
    add_engine_flags(parser)
    tolerate_server_flags(parser)
    given = parser.read(arguments)
    options = take_engine_options(given)
    contexts, rounds = given.get("context", [_CONTEXT]), given.get("rounds", _ROUNDS)
    temperature = given.get("temperature", 0.0)
    if min(*contexts, rounds) < 1 or not 0 <= temperature <= 100:
        parser.error("--context and --rounds must be at least 1, and --temperature from 0 to 100")
    if not 1 <= given.get("rows", 1) <= 32:
        parser.error("--rows must be from 1 to 32")
    report = interruptibly(lambda: _measure(options, contexts, rounds, given.get("rows"), temperature))
    print(json.dumps(report, indent=2) if given.get("json") else _table(report))


def _measure(
    options: EngineOptions, contexts: Sequence[int], rounds: int, rows: int | None, temperature: float
) -> dict[str, Any]:
    # Imported here because they are slow to import, and --help needs none of them.
    from ampflash.engine.runner import Runner
    from ampflash.startup.devices import describe_devices
    from ampflash.startup.prepare import prepare
    from ampflash.timing import time_answers, time_requests, used_bytes

    prepared = prepare(options)
    samplers = prepared.defaults.model_copy(update={"temperature": temperature})
    random_part = "Random weights" if options.load_format == "dummy" else "Prompts of random tokens"
    with closing(Runner(prepared.spec)) as runner:
        timings = time_requests(runner, contexts, rounds, rows, samplers)
        answers = {}
        if options.load_format != "dummy" and prepared.tokenizer and prepared.writer:
            answers = time_answers(runner, prepared, samplers, rounds * _ANSWER_TOKENS_PER_ROUND)
        return {
            "model": options.model,
            "drafter": options.speculative_config,
            "device": describe_devices(prepared.spec),
            "temperature": temperature,
            "memory": {field: getattr(runner.plan, field) for field in _PLAN_FIELDS},
            "results": [asdict(timing) for timing in timings],
            "answers": [{"answer": name, **asdict(timing)} for name, timing in answers.items()],
            "card_used_bytes": used_bytes(prepared.spec.devices),
            "note": f"{random_part} tell nothing of acceptance: with real text, expect other tokens a round.",
        }


def _table(report: dict[str, Any]) -> str:
    memory = report["memory"]
    gib = {field.removesuffix("_bytes"): f"{memory[field] / 2**30:.2f}" for field in _PLAN_FIELDS[:4]}
    used = f" In use on the card: {used_bytes / 2**30:.2f} GiB." if (used_bytes := report["card_used_bytes"]) else ""
    return "\n".join(
        [
            f"{report['model']} on {report['device']}, temperature {report['temperature']:g}",
            f"GiB a rank: {gib['weight']} weights, {gib['activation']} activations, {gib['cache']} cache, "
            f"of {gib['budget']}. Longest context: {memory['max_model_len']:,} tokens.{used}",
            "",
            *_rows(report["results"]),
            "",
            report["note"],
            *(["", *_rows(report["answers"])] if report["answers"] else []),
        ]
    )


def _rows(results: Sequence[dict[str, Any]]) -> list[str]:
    columns = [column for column in _COLUMNS if results[0].get(column[1]) is not None]
    return [
        "  ".join(heading for heading, _, _ in columns),
        *(
            "  ".join(f"{result[field]:>{len(heading)}{form}}" for heading, field, form in columns)
            for result in results
        ),
    ]
