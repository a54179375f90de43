"""Times single requests by the engine's own clocks, with no tokenizer and no HTTP in the way."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from ampflash import _native
from ampflash.checkpoints.generation import GenerationDefaults
from ampflash.engine.devices import CPU
from ampflash.engine.runner import Runner
from ampflash.engine.specs import Request
from ampflash.errors import Error, StartupError

if TYPE_CHECKING:
    from ampflash._native import Event

_WARM_UP_ROUNDS = 8


@dataclass(frozen=True, kw_only=True)
class Timing:
    context: int
    rounds: int
    rows_per_round: float
    round_ms: float
    round_gb: float  # that a rank must read
    floor_ms: float | None  # the time for that at the card's peak bandwidth
    tokens_per_round: float
    decode_tokens_per_second: float
    prefill_tokens_per_second: float


def time_requests(runner: Runner, contexts: Sequence[int], rounds: int, samplers: GenerationDefaults) -> list[Timing]:
    limit = runner.plan.max_model_len
    if max(contexts) + _most_rows(runner) + 1 > limit:
        raise StartupError(
            f"--context {max(contexts)} leaves no room for a round in the limit of {limit} tokens. "
            f"Use at most {limit - _most_rows(runner) - 1}."
        )
    prompts = random.Random(0)
    _time(runner, min(*contexts, runner.spec.max_num_batched_tokens), _WARM_UP_ROUNDS, samplers, prompts)
    return [_time(runner, context, rounds, samplers, prompts) for context in contexts]


def used_bytes(devices: Sequence[int]) -> int | None:
    """On the fullest of the ranks' cards, by all programs. Memory is taken at the start, so this is also the peak."""
    if CPU in devices:
        return None
    return max(_native.cards()[card].total_bytes - _native.free_bytes(card) for card in devices)


def _floor_ms(devices: Sequence[int], rank_bytes: int) -> float | None:
    if CPU in devices:
        return None
    cards = _native.cards()
    return max(1000 * rank_bytes * devices.count(card) / cards[card].peak_bytes_per_second for card in devices)


def _most_rows(runner: Runner) -> int:
    return 1 + (runner.spec.drafter.depth if runner.spec.drafter else 0)


def _time(runner: Runner, context: int, rounds: int, samplers: GenerationDefaults, prompts: random.Random) -> Timing:
    request = Request(
        id=0,
        prompt=tuple(prompts.choices(range(runner.spec.target.vocab_size), k=context)),
        max_tokens=min(1 + rounds * _most_rows(runner), runner.plan.max_model_len - context),
        temperature=samplers.temperature,
        top_k=max(samplers.top_k, 0),
        top_p=samplers.top_p,
        min_p=samplers.min_p,
    )
    before = runner.stats()
    collector = _Collector(rounds)
    runner.submit(request, collector)
    events = collector.result.result()
    while (after := runner.stats()).running and not runner.failure:  # a cancellation takes effect at the next step
        time.sleep(0.001)
    round_seconds = (after.round_seconds - before.round_seconds) / (after.rounds - before.rounds)
    tokens_per_round = fmean(len(event.tokens) for event in events)
    round_bytes = runner.plan.round_bytes(context)
    return Timing(
        context=context,
        rounds=len(events),
        rows_per_round=fmean(1 + event.drafted for event in events),
        round_ms=1000 * round_seconds,
        round_gb=round_bytes / 1e9,
        floor_ms=_floor_ms(runner.spec.devices, round_bytes),
        tokens_per_round=tokens_per_round,
        decode_tokens_per_second=tokens_per_round / round_seconds,
        prefill_tokens_per_second=(after.prefill_tokens - before.prefill_tokens)
        / (after.prefill_seconds - before.prefill_seconds),
    )


class _Collector:
    """Gathers the events of a number of rounds. A request's first event is its prefill's, and is left out."""

    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._events: list[Event] = []
        self.result: Future[list[Event]] = Future()

    def on_event(self, event: Event) -> bool:
        self._events.append(event)
        if event.finish or len(self._events) > self._rounds:
            self.result.set_result(self._events[1:])
        return not self.result.done()

    def on_failure(self, error: Error) -> None:
        self.result.set_exception(error)
