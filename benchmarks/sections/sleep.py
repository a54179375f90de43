"""Times sleeping and waking within one RTX 3090's memory, and checks that a conversation outlasts them."""

import time
from collections.abc import Callable

from ampflash.engine.replies import events_of, tokens_in
from ampflash.engine.runner import Runner
from ampflash.specs import Request
from ampflash.timing import used_bytes
from harness import MEMORY_OF_A_3090, Run
from sections.serving import Client

HISTORY_TOKENS, QUESTION_TOKENS, REPLY_TOKENS = 16_384, 40, 16
GOALS = {1: {"Goal for waking, s": 5, "Goal on the card, GiB": 1}, 2: {"Goal on the card, GiB": 1}}


def second_turn(runner: Runner, prompt: tuple[int, ...], between: Callable[[], None]) -> list[tuple[int, float]]:
    """Runs two turns on an empty cache, and returns the second's tokens with their logprobs."""
    runner.forget_prefixes()
    history = prompt[:-QUESTION_TOKENS]
    list(events_of(runner, Request(id=0, prompt=history, max_tokens=1)))
    between()
    # Without drafts, since a draft tree's shape may change the last bits.
    events = list(events_of(runner, Request(id=0, prompt=prompt, max_tokens=REPLY_TOKENS, max_drafts=0)))
    if events[0].cached_tokens < len(history):
        raise ValueError(f"The second turn reused {events[0].cached_tokens} of {len(history)} tokens.")
    return [(token.id, token.logprob) for token in tokens_in(events)]


def levels(run: Run) -> None:
    with run.engine(f"--enable-sleep-mode {'' if run.quick else MEMORY_OF_A_3090}") as runner:
        length = min(run.scaled(HISTORY_TOKENS) + QUESTION_TOKENS, runner.plan.max_model_len - REPLY_TOKENS)
        prompt = Client(runner).text(length)
        wanted = second_turn(runner, prompt, lambda: None)
        for level, goals in GOALS.items():

            def nap(level: int = level, goals: dict[str, int] = goals) -> None:
                began = time.perf_counter()
                reached = runner.sleeper.sleep(level)
                figures = {"Falling asleep, s": time.perf_counter() - began}
                if (used := used_bytes(runner.spec.devices)) is not None:
                    figures["Left on the card, GiB"] = used / 2**30
                began = time.perf_counter()
                runner.sleeper.wake_up()
                run.record(f"Level {reached}", figures | {"Waking, s": time.perf_counter() - began} | goals)

            if second_turn(runner, prompt, nap) != wanted:
                raise ValueError(f"After a sleep at level {level}, the next turn's tokens differ.")
        run.section["notes"] = [f"The cache held a conversation of {length - QUESTION_TOKENS:,} tokens."]
