"""Measures how much a tool-call grammar slows down decoding.

Random weights never write a call. So the reply's first token is declared to be the token that opens a call, and the
grammar matches the rest of the reply as one long string argument.
"""

import random
from dataclasses import replace
from itertools import islice
from statistics import median

from ampflash import _native
from ampflash.engine.replies import tokens_in
from ampflash.engine.runner import Runner
from ampflash.specs import Request
from ampflash.specs.grammar import CallRule, GrammarSpec
from ampflash.timing import run_rounds
from harness import CONTEXT, SAMPLERS, Run
from llguidance import _lib

ROWS, ROUNDS, REPEATS = 16, 100, 3


def timed(runner: Runner, request: Request, rounds: int) -> tuple[list[int], float]:
    """Returns the reply's tokens, and the mean milliseconds of a decoding round."""
    events, seconds, _ = run_rounds(runner, request, rounds)
    if events[-1].error:
        raise ValueError(events[-1].error)
    return [token.id for token in tokens_in(events)], 1000 * seconds


def grammars(vocab_size: int, reply: list[int]) -> dict[str, GrammarSpec | None]:
    """Builds the grammars to compare. Each allows every token of `reply`, so all cases generate the same text."""
    unsampled, closer, stop = islice(set(range(vocab_size)) - set(reply), 3)
    texts = [b"%s word%d" % (b"\xff" * (token in (closer, stop)), token) for token in range(vocab_size)]
    string = _native.Vocabulary(_lib.__file__, texts, [stop]).compile(f"start: /(?s:.*)/ <[{closer}]>")
    return {
        "No grammar": None,
        "Tools, outside a call": GrammarSpec(None, None, CallRule(unsampled, (closer,), string)),
        "Tools, inside a string argument": GrammarSpec(None, None, CallRule(reply[0], (closer,), string)),
        "A mask for each row, as for a forced call": GrammarSpec(string, None),
    }


def tool_calls(run: Run) -> None:
    rounds = run.scaled(ROUNDS)
    # A prefix cache hit rounds differently, which could change the reply between runs.
    with run.engine(enable_prefix_caching=False) as runner:
        vocab_size = runner.spec.target.vocab_size
        prompt = tuple(random.Random(0).choices(range(vocab_size), k=run.scaled(CONTEXT)))
        # Keep max_tokens far away: near it, the engine stops overlapping host and device work, and is slower.
        request = Request(id=0, prompt=prompt, max_tokens=(rounds + 64) * ROWS, tree_rows=ROWS, **SAMPLERS)
        cases = grammars(vocab_size, timed(runner, request, rounds)[0])
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(REPEATS):
            for name, grammar in cases.items():
                times[name].append(timed(runner, replace(request, grammar=grammar), rounds)[1])
        if refused := runner.stats().refused_tokens:
            raise ValueError(f"The grammars refused {refused} tokens, so the cases are not comparable.")
    for name, each in times.items():
        speed = 100 * median(times["No grammar"]) / median(each)
        run.record(name, {"Round, ms": median(each), "Speed, %": speed, "Goal, %": 95 if "Tools" in name else None})
