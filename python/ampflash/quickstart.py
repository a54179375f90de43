"""What ./run.sh starts: `ampflash serve`, with a model chosen for this machine when none is named."""

import json
import logging
import math
import shlex
import sys
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from ampflash.api.options import ServerOptions
from ampflash.cli import serve
from ampflash.cli.process import run_command
from ampflash.doctor.projection import round_seconds_by_bandwidth
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.startup.free_memory import UsableCard, usable_cards

logger = logging.getLogger("ampflash.quickstart")


class Choice(NamedTuple):
    model: str
    drafter: str
    download_gb: int
    # Maps a tensor-parallel size to the bytes that each card needs for a 16K context. A test checks these.
    needs: Mapping[int, float]


GEMMA_31B = Choice("Intel/gemma-4-31B-it-int4-AutoRound", "z-lab/gemma-4-31B-it-DFlash", 22, {4: 7e9, 2: 12e9, 1: 22e9})
GEMMA_26B = Choice(
    "Intel/gemma-4-26B-A4B-it-int4-AutoRound", "google/gemma-4-26B-A4B-it-assistant", 16, {2: 9.5e9, 1: 16e9}
)
GEMMA_12B_INT8 = Choice("Intel/gemma-4-12B-it-int8-AutoRound", "google/gemma-4-12B-it-assistant", 14, {1: 14.5e9})
GEMMA_12B_INT4 = Choice(
    "google/gemma-4-12B-it-qat-w4a16-ct", "google/gemma-4-12B-it-qat-q4_0-unquantized-assistant", 11, {2: 6e9, 1: 9.5e9}
)
CHOICES = (GEMMA_31B, GEMMA_26B, GEMMA_12B_INT8, GEMMA_12B_INT4)  # the best first
SMALL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MINIATURE = Path(__file__).parents[2] / "tests" / "miniature"
_SMALL_MODEL_NEEDS = 6e9


def choose_model(given: Mapping[str, Any], cards: Mapping[int, UsableCard]) -> dict[str, Any]:
    """Flags for the best model that fits, on the cards where it runs fastest. `cards` is empty for the CPU."""
    if not cards:
        return {"model": SMALLEST_MODEL}

    def share(layout: Sequence[int]) -> float:
        usable = (cards[card].usable_bytes / layout.count(card) if card in cards else 0 for card in layout)
        return min(usable, default=0)

    def placed(layout: Sequence[int]) -> dict[str, Any]:
        # If the number of cards differs from the user's --tensor-parallel-size, set no flags, and let `serve` report
        # it.
        met = given.get("tensor_parallel_size", len(layout)) == len(layout)
        return {"devices": tuple(layout), "tensor_parallel_size": len(layout)} if met else {}

    layouts = _layouts(given, sorted(cards, key=lambda card: -cards[card].usable_bytes))
    limit = given.get("gpu_memory_limit", math.inf)
    for choice in CHOICES:
        if fitting := [each for each in layouts if min(share(each), limit) >= choice.needs.get(len(each), math.inf)]:
            fastest = min(fitting, key=lambda layout: _round_seconds([cards[card] for card in layout]))
            return {"model": choice.model, "speculative_config": {"model": choice.drafter}} | placed(fastest)
    return {"model": SMALL_MODEL if share(layouts[0]) >= _SMALL_MODEL_NEEDS else SMALLEST_MODEL} | placed(layouts[0])


def _layouts(given: Mapping[str, Any], roomiest_first: Sequence[int]) -> list[Sequence[int]]:
    """The candidate sets of cards, given the user's flags. The first is the one to use for a small model."""
    if "devices" in given:
        return [given["devices"]]
    counts = [given["tensor_parallel_size"]] if "tensor_parallel_size" in given else [1, 2]
    return [layout for count in counts for layout in combinations(roomiest_first, count)] or [roomiest_first]


def _round_seconds(cards: Sequence[UsableCard]) -> float:
    """Estimates one decoding round's time on these cards, which the slowest card determines."""
    return round_seconds_by_bandwidth(min(card.peak_bytes_per_second for card in cards), paired=len(cards) > 1)


def _usable_cards(given: Mapping[str, Any]) -> dict[int, UsableCard]:
    if given.get("device") == "cpu":
        return {}
    # Validate these two flags before using them, by building an EngineOptions.
    checked = given.keys() & {"gpu_memory_utilization", "tensor_parallel_size"}
    options = EngineOptions(model=GEMMA_31B.model, **{key: given[key] for key in checked})
    return usable_cards(options.gpu_memory_utilization, given.get("devices", ()))


def _explain(model: str, *, own_drafter: bool) -> None:
    choice = next((choice for choice in CHOICES if choice.model == model), None)
    if choice is not GEMMA_31B:
        name, needs = ("Gemma-4-31B", GEMMA_31B.needs) if choice else ("Gemma-4-12B", GEMMA_12B_INT4.needs)
        logger.info("%s needs %g GB to use on one card, or %g GB on each of two.", name, needs[1] / 1e9, needs[2] / 1e9)
    if choice and own_drafter:
        logger.info("Serving %s with your --speculative-config.", model)
    elif choice:
        logger.info("Serving %s with %s. The first start downloads %d GB.", model, choice.drafter, choice.download_gb)
    else:
        logger.info("Serving the small %s instead.", model)


def _demo() -> dict[str, Any]:
    if not MINIATURE.is_dir():
        raise StartupError("--demo serves tests/miniature, which is part of the source. Use a checkout's ./run.sh.")
    return {
        "model": str(MINIATURE / "target-autoround"),
        # A fixed draft length forces drafting. Otherwise the engine may choose not to draft on a CPU, and the demo
        # would show no speculation.
        "speculative_config": {"model": str(MINIATURE / "drafter-zlab"), "num_speculative_tokens": 15},
        "served_model_name": ["gemma-4-miniature"],
    }


def _print_request(url: str, options: ServerOptions, question: str) -> None:
    body = {
        "model": options.served_model_name[0],
        "messages": [{"role": "user", "content": question}],
        "max_tokens": 200,
    }
    key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if options.api_key else ""
    address = shlex.quote(f"{url.replace('//0.0.0.0', '//127.0.0.1')}/v1/chat/completions")
    command = f"curl {address} -H 'Content-Type: application/json'{key} \\\n    -d {shlex.quote(json.dumps(body))}"
    print(f"\nReady. In another terminal, try:\n\n  {command}\n", flush=True)


def main(arguments: Sequence[str]) -> None:
    parser = serve.build_parser("./run.sh")
    parser.usage = "%(prog)s [--demo | MODEL] [flags]"
    parser.add_argument("--demo", action="store_true", help="serve the miniature Gemma-4; nothing is downloaded")
    given = parser.read(arguments)
    question = "Write a quicksort in Python."
    if given.pop("demo", False):
        if "model" in given:
            parser.error("--demo serves the miniature, so name no model with it")
        given, question = _demo() | given, "Count from 3 to 40."
        logger.info("The miniature knows a few tasks only; %s lists them.", MINIATURE / "README.md")
    elif "model" not in given:
        chosen = choose_model(given, _usable_cards(given))
        _explain(chosen["model"], own_drafter="speculative_config" in given)
        given = chosen | given
    serve.run(given, lambda url, options, _: _print_request(url, options, question))


if __name__ == "__main__":
    sys.exit(run_command(lambda: main(sys.argv[1:])))
