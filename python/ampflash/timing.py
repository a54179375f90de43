"""Times one request at a time, using the engine's own timers."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING

from ampflash import _native
from ampflash.checkpoints.generation import GenerationDefaults
from ampflash.engine.replies import events_of, tokens_in
from ampflash.engine.runner import Runner
from ampflash.errors import StartupError
from ampflash.specs import Request
from ampflash.startup.devices import CPU
from ampflash.startup.prepare import PreparedModel

if TYPE_CHECKING:
    from ampflash._native import Event

_WARM_UP_ROUNDS = 8
# One question for prose and one for code, so that the results compare with the speeds that RTX 3090 owners publish.
_QUESTIONS = {
    "prose": "Write an essay of 800 words on how attention works in transformers.",
    "code": "Write quicksort in Python, with comments that explain each step.",
}


@dataclass(frozen=True, kw_only=True)
class Timing:
    context: int
    rounds: int
    rows_per_round: float
    round_ms: float
    round_gb: float  # the gigabytes that one rank must read in a decoding round
    floor_ms: float | None  # the time to read `round_gb` at the card's peak bandwidth
    tokens_per_round: float
    decode_tokens_per_second: float
    prefill_tokens_per_second: float


@dataclass(frozen=True, kw_only=True)
class AnswerTiming:
    tokens: int
    rows_per_round: float
    round_ms: float
    tokens_per_round: float
    decode_tokens_per_second: float


def time_requests(
    runner: Runner, contexts: Sequence[int], rounds: int, rows: int | None, samplers: GenerationDefaults
) -> list[Timing]:
    """Times decoding after random prompts.

    `rows` is the number of tokens verified in each round. By default it is one more than the drafter's depth.
    """
    drafter, limit = runner.spec.drafter, runner.plan.max_model_len
    if rows is not None and not (drafter and drafter.drafts_trees):
        raise StartupError("--rows sizes a tree, which needs a drafter with weights and no num_speculative_tokens.")
    rows = rows or 1 + (drafter.depth if drafter else 0)
    if max(contexts) + rows + 1 > limit:
        raise StartupError(
            f"--context {max(contexts)} leaves no room for a round in the limit of {limit} tokens. "
            f"Use at most {limit - rows - 1}."
        )
    prompts = random.Random(0)
    runner.forget_prefixes()  # an earlier call drew the same prompts, and a cached one would not be prefilled

    def timed(context: int, rounds: int) -> Timing:
        prompt = prompts.choices(range(runner.spec.target.vocab_size), k=context)
        # Set max_tokens well past the timed rounds: near that limit, the engine stops overlapping host and GPU work.
        request = replace(_sampled_request(prompt, (rounds + 64) * rows, samplers), tree_rows=rows)
        return _time_rounds(runner, request, rounds)

    timed(min(*contexts, runner.spec.max_num_batched_tokens), _WARM_UP_ROUNDS)
    return [timed(context, rounds) for context in contexts]


def time_answers(
    runner: Runner, model: PreparedModel, samplers: GenerationDefaults, max_tokens: int
) -> dict[str, AnswerTiming]:
    """Times the answer to each of _QUESTIONS.

    A question is left out if it does not fit the context, or if its answer ends with the first token.
    """
    answers = {}
    for name, question in _QUESTIONS.items():
        request = replace(_sampled_request(model.prompt(question), max_tokens, samplers), stop_tokens=model.stop_tokens)
        if len(request.prompt) < runner.plan.max_model_len:
            (_, *events), seconds, _ = run_rounds(runner, request, max_tokens)
            if events:
                answers[name] = _answer_timing(events, seconds)
    return answers


def _answer_timing(events: Sequence[Event], seconds: float) -> AnswerTiming:
    tokens = len(tokens_in(events))
    return AnswerTiming(
        tokens=1 + tokens,
        rows_per_round=fmean(1 + event.drafted for event in events),
        round_ms=1000 * seconds,
        tokens_per_round=tokens / len(events),
        decode_tokens_per_second=tokens / len(events) / seconds,
    )


def _sampled_request(prompt: Sequence[int], max_tokens: int, samplers: GenerationDefaults) -> Request:
    return Request(
        id=0,
        prompt=tuple(prompt),
        max_tokens=max_tokens,
        temperature=samplers.temperature,
        top_k=max(samplers.top_k, 0),
        top_p=samplers.top_p,
        min_p=samplers.min_p,
    )


def used_bytes(devices: Sequence[int]) -> int | None:
    """The bytes in use, by all programs together, on the fullest of these cards.

    The engine allocates only at start-up, so a reading taken later includes its peak use.
    """
    if CPU in devices:
        return None
    return max(_native.cards()[card].total_bytes - _native.free_bytes(card) for card in devices)


def _floor_ms(devices: Sequence[int], rank_bytes: int) -> float | None:
    if CPU in devices:
        return None
    cards = _native.cards()
    return max(1000 * rank_bytes * devices.count(card) / cards[card].peak_bytes_per_second for card in devices)


def run_rounds(runner: Runner, request: Request, rounds: int) -> tuple[list[Event], float, float]:
    """Runs the request for at most `rounds` decoding rounds.

    Returns the engine's events, the mean seconds per round, and the prefill speed in tokens per second.
    """
    before = runner.stats()
    with closing(events_of(runner, request)) as reply:
        events = list(islice(reply, 1 + rounds))
    # Closing `reply` cancelled the request, but that takes effect only at the engine's next step, so wait for it.
    while (after := runner.stats()).busy and not runner.failure:
        time.sleep(0.001)
    return (
        events,
        (after.round_seconds - before.round_seconds) / max(after.rounds - before.rounds, 1),
        (after.prefill_tokens - before.prefill_tokens) / (after.prefill_seconds - before.prefill_seconds),
    )


def _time_rounds(runner: Runner, request: Request, rounds: int) -> Timing:
    context = len(request.prompt)
    (_, *events), round_seconds, prefill_tokens_per_second = run_rounds(runner, request, rounds)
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
        prefill_tokens_per_second=prefill_tokens_per_second,
    )
