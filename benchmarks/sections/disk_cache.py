"""Times a long conversation's next turn after a restart, and what writing the disk cache costs another stream."""

import os
import shutil
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from ampflash.engine.replies import events_of, tokens_in
from ampflash.engine.runner import Runner
from ampflash.options import EngineOptions
from ampflash.specs import EngineSpec, Request
from ampflash.startup.disk_cache import with_disk_cache
from ampflash.startup.prepare import prepare
from harness import CONTEXT, Run
from sections.serving import CONVERSATION_TOKENS, Client

TURN_TOKENS, REPLY_TOKENS = 200, 32


def next_turn(runner: Runner, prompt: tuple[int, ...]) -> tuple[float, int, list[tuple[int, float]]]:
    """Returns the seconds to the first token, the cached tokens, and the reply with its logprobs."""
    began = time.perf_counter()
    reply = events_of(runner, Request(id=0, prompt=prompt, max_tokens=REPLY_TOKENS, max_drafts=0))
    first = next(reply)
    seconds = time.perf_counter() - began
    return seconds, first.cached_tokens, [(token.id, token.logprob) for token in tokens_in([first, *reply])]


def wait_for_writes(runner: Runner) -> None:
    time.sleep(0.05)
    while runner.stats().disk.busy:
        time.sleep(0.005)


def round_times(runner: Runner, prompt: tuple[int, ...], rounds: int, writes: bool) -> tuple[list[float], float]:
    """Times a stream's rounds. Returns each one's seconds, and the gigabytes written meanwhile.

    With `writes`, only the rounds before the disk cache finishes writing count.
    """
    stamps, written = [], []
    # With drafts, the rounds of one run would verify more rows than another's, and their times could not be compared.
    request = Request(id=0, prompt=prompt, max_tokens=runner.plan.max_model_len, max_drafts=0)
    with closing(events_of(runner, request)) as reply:
        for _ in reply:
            disk = runner.stats().disk
            stamps.append(time.perf_counter())
            written.append(disk.written_bytes)
            if len(stamps) > rounds or (writes and len(stamps) > 4 and not disk.busy):
                break
    return [after - before for before, after in pairwise(stamps[2:])], (written[-1] - written[2]) / 1e9


def time_writes(run: Run, runner: Runner, history: tuple[int, ...]) -> None:
    """Compares a short stream's rounds while the long prefix is written with its rounds before and after."""
    client, rounds = Client(runner), run.scaled(100) + 4
    short = client.text(run.scaled(CONTEXT))
    round_times(runner, short, rounds, writes=False)  # a warm-up
    wait_for_writes(runner)
    before, _ = round_times(runner, short, rounds, writes=False)
    wait_for_writes(runner)
    client.ask([history], 1)
    during, gigabytes = round_times(runner, short, 10 * rounds, writes=True)
    wait_for_writes(runner)
    after, _ = round_times(runner, short, rounds, writes=False)
    loss = 100 * (1 - fmean(before + after) / fmean(during))
    run.record("Another stream's loss of speed while a prefix is written, %", {"Measured": loss, "Goal, at most": 3})
    run.record("That stream's longest round, over its usual one", {"Measured": max(during) / fmean(before + after)})
    run.record("Writing, GB/s", {"Measured": gigabytes / sum(during)})


def cached_in(folder: Path, run: Run, options: EngineOptions, spec: EngineSpec) -> EngineSpec:
    spec = with_disk_cache(spec, replace(options, disk_cache=str(folder)))
    return replace(spec, disk_cache=replace(spec.disk_cache, min_tokens=run.scaled(spec.disk_cache.min_tokens)))


def restart(run: Run) -> None:
    length = run.scaled(CONVERSATION_TOKENS)
    options = replace(run.options(), max_model_len=length + 1024)
    spec = prepare(options).spec
    with tempfile.TemporaryDirectory() as scratch:
        first, second = Path(scratch, "first"), Path(scratch, "second")
        with closing(Runner(cached_in(first, run, options, spec))) as runner:
            client = Client(runner)
            history, turn = client.text(length), client.text(run.scaled(TURN_TOKENS))
            time_writes(run, runner, history)
            wait_for_writes(runner)
            # The restarted engine gets the files as they are now, before this one has cached the next turn.
            shutil.copytree(first, second, copy_function=os.link)
            warm, _, uninterrupted = next_turn(runner, history + turn)
        with closing(Runner(cached_in(second, run, options, spec))) as runner:
            seconds, cached, reply = next_turn(runner, history + turn)
            gigabytes = runner.stats().disk.read_bytes / 1e9
    assert cached == length, f"{cached} of {length} tokens were cached"
    assert reply == uninterrupted, "the reply differs after the restart"
    name = f"A turn of {len(turn):,} tokens after {length:,}"
    run.record(f"{name}, without a restart: first token, s", {"Measured": warm})
    run.record("That turn after a restart: first token, s", {"Measured": seconds, "Goal, at most": 2})
    run.record("Read for it, GB", {"Measured": gigabytes})
