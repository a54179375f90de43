"""Times `ampflash serve` from its launch, and compares what an HTTP client gets with the bare engine."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from statistics import median

import httpx
from ampflash.engine.replies import events_of, tokens_in
from ampflash.engine.runner import Runner
from ampflash.specs import Request
from ampflash.startup.prepare import prepare
from harness import SAMPLERS, Run, Skip, forced_acceptance

QUESTION = "Write an essay of 800 words on how attention works in transformers."
TOKENS_PER_ROUND, REPEATS = 5, 3


def rate(generate: Callable[[int], int], tokens: int) -> float:
    """Measures tokens a second, prefill included. `generate` returns how many tokens arrived."""
    rates = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        if generate(tokens) < tokens:
            raise ValueError("A reply ended early.")
        rates.append(tokens / (time.perf_counter() - began))
    return median(rates)


def stream(client: httpx.Client, tokens: int) -> int:
    body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": tokens, "seed": 0, **SAMPLERS}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    text = client.post("/v1/chat/completions", json=body).raise_for_status().text
    return int(re.findall(r'"completion_tokens": ?(\d+)', text)[-1])


def url_of(server: subprocess.Popen[str]) -> str:
    line = ""
    for line in server.stderr:
        if found := re.search(r"startup complete.* (http://\S+)", line):
            return found[1]
    raise Skip(f"The server did not start: {line}")


@contextmanager
def launched(flags: Sequence[str]) -> Iterator[tuple[httpx.Client, float]]:
    """Starts a server. Gives a client for it, and the seconds from the launch to the end of its first answer."""
    command = [sys.executable, "-m", "ampflash", "serve", *flags, "--host=127.0.0.1", "--port=0"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    began = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            with httpx.Client(base_url=url_of(server), timeout=120, trust_env=False) as client:
                stream(client, 16)
                yield client, time.perf_counter() - began
        finally:
            server.kill()


def overhead(run: Run) -> None:
    run.need_drafter()
    flags, tokens = forced_acceptance(TOKENS_PER_ROUND), run.scaled(1000)
    # An empty cache makes the server autotune, whatever ran before it. The bare engine then reuses its choices.
    os.environ["AMPFLASH_CACHE_ROOT"] = str(run.folder / "cache-of-first-launch")
    with launched([*run.engine_flags, *flags.split()]) as (client, seconds):
        run.record("From the first launch to the first answer, s", {"Measured": seconds})
        over_http = rate(lambda count: stream(client, count), tokens)
    run.record(f"Over HTTP with {TOKENS_PER_ROUND} tokens a round forced, tokens/s", {"Measured": over_http})
    model = prepare(run.options(flags))
    request = {"id": 0, "prompt": model.prompt(QUESTION), **SAMPLERS}
    with closing(Runner(model.spec)) as runner:
        bare = rate(lambda count: len(tokens_in(events_of(runner, Request(max_tokens=count, **request)))), tokens)
    run.record("The same, % of the bare engine's", {"Measured": 100 * over_http / bare})
