"""Times typical agent workloads: a late turn of a long conversation, an image, and concurrent requests."""

import math
import queue
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

from ampflash.engine.runner import Runner
from ampflash.errors import Error
from ampflash.specs import Request
from ampflash.specs.vision import Image
from harness import CONTEXT, MEMORY_OF_A_3090, Run, forced_acceptance

TURNS, CONVERSATION_TOKENS = 12, 50_000
REPLY_OPENING, REPLY_TOKENS = 4, 8
SIDE_REQUESTS = 3
SAMPLED_TOKENS = 200
STREAM_PROMPT, WARM_UP_TOKENS = 24, 12
# Concurrent requests to test, each with its goal in tokens a second if it has one. The counts lie on both sides of each
# batch size at which the kernels change.
PLAIN_GOALS = dict.fromkeys((1, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 96)) | {128: 4200}
FORCED_GOALS = dict.fromkeys((1, 8, 9, 16, 17, 32, 33, 64)) | {9: 1750, 16: 2400, 32: 3200}
WORST_LOSS = "Worst loss from adding streams, %"


@dataclass
class Reply:
    submitted: float
    first_token: float = 0
    last_token: float = 0

    def __post_init__(self):
        self.outcome = queue.SimpleQueue()

    def on_event(self, event):
        self.last_token = time.perf_counter()
        self.first_token = self.first_token or self.last_token
        if event.finish:
            self.outcome.put(Error(event.error) if event.error else None)
        return True

    def on_failure(self, error):
        self.outcome.put(error)

    @property
    def wait(self):
        return self.first_token - self.submitted


class Client:
    def __init__(self, runner: Runner):
        self.runner = runner
        self._random = random.Random(0)

    def text(self, length: int) -> tuple[int, ...]:
        return tuple(self._random.choices(range(self.runner.spec.target.vocab_size), k=length))

    def ask(self, prompts: Sequence[tuple[int, ...]], max_tokens: int, **settings) -> list[Reply]:
        replies = []
        for prompt in prompts:
            replies.append(Reply(time.perf_counter()))
            self.runner.submit(Request(id=0, prompt=prompt, max_tokens=max_tokens, **settings), replies[-1])
        for reply in replies:
            if error := reply.outcome.get():
                raise error
        return replies

    def turn(self, history: tuple[int, ...]) -> Reply:
        """Runs one chat turn. As with Gemma's template, the next turn's prompt will share only `history` with it."""
        return self.ask([history + self.text(REPLY_OPENING)], REPLY_TOKENS, resume_points=(len(history),))[0]


def time_conversation(run: Run, client: Client) -> None:
    turn_tokens = min(run.scaled(CONVERSATION_TOKENS), client.runner.plan.max_model_len - 64) // TURNS
    history = ()
    for _ in range(TURNS - 1):
        history += client.text(turn_tokens)
        client.turn(history)
    replies = {
        f"Turn {TURNS} ({turn_tokens:,} new tokens after {len(history):,})": client.turn(
            history + client.text(turn_tokens)
        )
    }
    for _ in range(SIDE_REQUESTS):
        client.ask([client.text(turn_tokens // 2)], REPLY_TOKENS)
    replies[f"That turn after {SIDE_REQUESTS} side requests"] = client.turn(history + client.text(turn_tokens))
    alone = time_last_tokens(client, len(history), turn_tokens + REPLY_OPENING)
    for name, reply in replies.items():
        figures = {"Measured": reply.wait, "Relative, %": 100 * reply.wait / alone, "Goal, %": 150}
        run.record(f"{name}: first token, s", figures)


def time_last_tokens(client: Client, depth: int, count: int) -> float:
    """The seconds that an uncached prompt spends on the `count` tokens after its first `depth`."""
    runner, prompt = client.runner, client.text(depth + count)
    start = before = runner.stats()
    reply = Reply(time.perf_counter())
    runner.submit(Request(id=0, prompt=prompt, max_tokens=1), reply)
    while reply.outcome.empty() and (now := runner.stats()).prefill_tokens - start.prefill_tokens <= depth:
        before = now
        time.sleep(0.001)
    if error := reply.outcome.get():
        raise error
    after = runner.stats()
    return count * (after.prefill_seconds - before.prefill_seconds) / (after.prefill_tokens - before.prefill_tokens)


def time_image(run: Run, client: Client, goal: float | None = 100) -> None:
    """Measures how much the largest image adds to the time to first token, including its tokens' prefill."""
    if not (vision := client.runner.spec.vision):
        return
    columns = max(side for side in range(1, math.isqrt(vision.max_tokens) + 1) if vision.max_tokens % side == 0)
    pixels = random.Random(0).randbytes(3 * vision.max_tokens * vision.token_side**2)
    image = Image(first=64, columns=columns, rows=vision.max_tokens // columns, pixels=pixels, digest=(0,) * 8)
    without = min(client.ask([client.text(128)], 1)[0].wait for _ in range(3))
    wait = min(client.ask([client.text(128 + image.tokens)], 1, images=(image,))[0].wait for _ in range(3))
    place = "in host memory" if client.runner.plan.host_weight_bytes else "on the card"
    run.record(
        f"An image of {image.tokens} tokens, the tower {place}, ms", {"Measured": 1000 * (wait - without), "Goal": goal}
    )


def sampled_rate(run: Run, client: Client) -> float:
    """Decoding tokens a second at temperature 0.6, after a random prompt. With random weights no draft is accepted."""
    prompt, tokens = run.scaled(CONTEXT), run.scaled(SAMPLED_TOKENS)
    replies = [client.ask([client.text(prompt)], tokens, temperature=0.6, seed=seed)[0] for seed in range(2)]
    return len(replies) * (tokens - 1) / sum(reply.last_token - reply.first_token for reply in replies)


def serving(run: Run) -> None:
    """Runs with only a 3090's memory, so that other requests force a long conversation's KV cache out to the host."""
    with run.engine(MEMORY_OF_A_3090) as runner:
        client = Client(runner)
        with run.attempt("An image"):
            time_image(run, client)
        drafted = sampled_rate(run, client)
        time_conversation(run, client)
    # A short context leaves the vision tower room on the card.
    with run.engine(
        MEMORY_OF_A_3090, speculative_config=None, max_model_len=min(4096, runner.plan.max_model_len)
    ) as runner:
        client = Client(runner)
        with run.attempt("An image"):
            time_image(run, client)
        if run.options().speculative_config and run.options().load_format == "dummy":
            figures = {"Measured": drafted, "Relative, %": 100 * drafted / sampled_rate(run, client), "Goal, %": 95}
            run.record("A drafter that is never right, tokens/s", figures)


def stream_rates(run: Run, client: Client, counts: Sequence[int], tokens: int) -> dict[int, float]:
    """Tokens a second by the number of streams, from the first request's start to the last one's end."""
    rates = {}
    for count in counts[:2] if run.quick else counts:
        for length in (run.scaled(WARM_UP_TOKENS), run.scaled(tokens)):  # a warm-up, then the real run
            replies = client.ask([client.text(run.scaled(STREAM_PROMPT)) for _ in range(count)], length)
            rates[count] = count * length / (max(reply.last_token for reply in replies) - replies[0].submitted)
    return rates


def worst_loss(rates: Sequence[float]) -> float:
    """The largest drop in throughput from adding concurrent requests, in percent."""
    return 100 * max(1 - rate / best for rate, best in zip(rates, accumulate(rates, max), strict=True))


def time_short_prompts(run: Run, client: Client) -> None:
    def seconds(count: int, length: int) -> float:
        replies = client.ask([client.text(length) for _ in range(count)], 1)
        return max(reply.first_token for reply in replies) - replies[0].submitted

    side = 4 if run.quick else 32
    many, one = (median(seconds(*shape) for _ in range(5)) for shape in ((side, side), (1, side * side)))
    run.record(f"{side} prompts of {side} tokens", {"Time, over one prompt of all": many / one, "Goal, times": 1.15})


def streams(run: Run) -> None:
    with run.engine(speculative_config=None) as runner:
        client = Client(runner)
        rates = stream_rates(run, client, list(PLAIN_GOALS), 128)
        for count, rate in rates.items():
            figures = {"No drafter, tokens/s": rate, "Times one stream": rate / rates[1]}
            run.record(str(count), figures | {"Goal, no drafter": PLAIN_GOALS[count]})
        run.record(WORST_LOSS, {"No drafter, tokens/s": worst_loss([*rates.values()]), "Goal, at most": 3})
        time_short_prompts(run, client)
    with run.attempt("With a drafter"):
        run.need_drafter()
        with run.engine(forced_acceptance(4)) as runner:
            rates = stream_rates(run, Client(runner), list(FORCED_GOALS), 512)
        for count, rate in rates.items():
            run.record(str(count), {"4 tokens a round forced, tokens/s": rate, "Goal, forced": FORCED_GOALS[count]})
        run.record(WORST_LOSS, {"4 tokens a round forced, tokens/s": worst_loss([*rates.values()])})
