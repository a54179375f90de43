"""Compares two engines' logprobs, token by token."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ampflash import _native
from ampflash.engine.replies import events_of, tokens_in
from ampflash.engine.runner import Runner
from ampflash.specs import Request

TOP_LOGPROBS = 20  # the most that the engine reports
# The number of tokens that each round verifies. The checks set it because, left to choose, the engine might not draft.
TREE_ROWS = 16


class Choice(NamedTuple):
    """A generated token and its top logprobs, in a form that can be pickled between processes."""

    token: int
    top: dict[int, float]


def choices_in(events: Sequence[_native.Event]) -> list[Choice]:
    return [Choice(token.id, dict(token.top)) for token in tokens_in(events)]


def led_along(runner: Runner, request: Request, reply: Sequence[Choice]) -> list[Choice]:
    """Teacher forcing: returns the engine's own choice at each position of `reply`.

    After a mismatch, generation restarts with the tokens of `reply` so far as part of the prompt.
    """
    found: list[Choice] = []
    while (done := len(found)) < len(reply):
        prompt = (*request.prompt, *(choice.token for choice in reply[:done]))
        rest = replace(request, prompt=prompt, max_tokens=len(reply) - done)
        with closing(events_of(runner, rest)) as events:
            for choice in chain.from_iterable(choices_in([event]) for event in events):
                found.append(choice)
                if choice.token != reply[len(found) - 1].token:
                    break
    return found


def divergence(reference: Choice, other: Choice) -> float:
    """Estimates KL(reference || other) from the top logprobs alone. The result is a lower bound.

    A token that is in `reference.top` but not in `other.top` is given the lowest logprob in `other.top`, provided that
    its logprob in `reference` is higher than that. All remaining tokens are lumped together as one outcome.
    """
    floor = min(other.top.values())
    pairs = [(p, other.top.get(token, floor)) for token, p in reference.top.items() if token in other.top or p > floor]
    # Clamp the lumped tokens' probability to at least 1e-6. A smaller value is just the float32 logprobs' rounding
    # error, and may be negative.
    p_rest, q_rest = (max(1 - sum(math.exp(pair[side]) for pair in pairs), 1e-6) for side in (0, 1))
    return sum(math.exp(p) * (p - q) for p, q in [*pairs, (math.log(p_rest), math.log(q_rest))])


def distance(reference: dict[int, float], other: dict[int, float]) -> float:
    """The root mean square difference between two lists of top logprobs.

    A token that one list lacks gets that list's lowest logprob, which is the most it can have had.
    """
    floors = min(reference.values(), default=-math.inf), min(other.values(), default=math.inf)
    tokens = reference.keys() | other.keys()
    squares = [(reference.get(token, floors[0]) - other.get(token, floors[1])) ** 2 for token in tokens]
    return math.sqrt(sum(squares) / len(squares))
