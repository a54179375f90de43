"""Measures one request at a time: the speed of decoding and prefill, and memory use."""

import random
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from ampflash.checkpoints.generation import GenerationDefaults
from ampflash.engine.replies import events_of, tokens_in
from ampflash.engine.runner import Runner
from ampflash.specs import Request
from ampflash.startup.prepare import prepare
from ampflash.timing import Timing, time_answers, time_requests, used_bytes
from dummy_checkpoints import FP8_TARGET, TARGET
from harness import CONTEXT, MEMORY_OF_A_3090, PREFILL, SAMPLERS, Run, Skip

ROUNDS = 64
INT8_PREFILL, INT8_CACHE = "--prefill-arithmetic int8", "--kv-cache-dtype int8_per_token_head"
INT4_CACHE = "--kv-cache-dtype int4_per_token_head"
CACHES = {"16 bits": "", "int8": INT8_CACHE, "int4": INT4_CACHE}
DEFAULT_SHARE_OF_A_3090 = "--gpu-memory-limit 22195MiB"  # the default 0.92 of 24,126 MiB
# The columns of every comparison with llama.cpp.
ONE_ROW, SIXTEEN_ROWS, PREFILL_SPEED = "1 row at 1K, ms", "16 rows at 1K, ms", "Prefill of 8K, tokens/s"


def timings(run: Run, runner: Runner, contexts: list[int], rows: int | None = None, **samplers: Any) -> list[Timing]:
    count = run.scaled(ROUNDS)
    found = time_requests(runner, contexts, count, rows, GenerationDefaults(**SAMPLERS | samplers))
    if any(timing.rounds < count for timing in found):
        raise ValueError("A request ended early: its context was full, or its logits were not finite.")
    return found


def record_contexts(run: Run, runner: Runner, contexts: list[int], setting: str = "", rows: int | None = None) -> None:
    labels, limit = {}, runner.plan.max_model_len
    for context in map(run.scaled, contexts):
        with run.attempt(label := (f"{context / 1024:.0f}K" if context >= 1024 else str(context)) + setting):
            if context + 16 * (run.scaled(ROUNDS) + 2) > limit:
                raise Skip(f"The context holds {limit:,} tokens.")
            labels[context] = label
    for timing in timings(run, runner, list(labels), rows) if labels else ():
        figures = {"Round, ms": timing.round_ms, "GB read": timing.round_gb, "Floor, ms": timing.floor_ms}
        run.record(labels[timing.context], figures | {"Prefill, tokens/s": timing.prefill_tokens_per_second})


def record_setting(run: Run, setting: str, context: int, flags: str = "", **fields: Any) -> None:
    with run.attempt(setting), run.engine(flags, **fields) as runner:
        record_contexts(run, runner, [context], f", {setting}")


def rounds(run: Run) -> None:
    with run.engine() as runner:
        record_contexts(run, runner, [CONTEXT, PREFILL, 32768])
        [timing] = timings(run, runner, [run.scaled(CONTEXT)], top_k=0)
        run.record(f"{run.scaled(CONTEXT):,} tokens, no top-k", {"Round, ms": timing.round_ms})
    record_setting(run, "no drafter", CONTEXT, speculative_config=None)
    record_setting(run, "int8", PREFILL, f"{INT8_PREFILL} --decode-arithmetic int8")
    record_setting(run, "per-token int8 prefill", PREFILL, "--prefill-arithmetic int8_per_token")
    if run.options().model == str(run.folder / TARGET):
        record_setting(run, "FP8 weights", CONTEXT, model=str(run.folder / FP8_TARGET))


def long_context(run: Run) -> None:
    record_setting(run, "16-bit cache", 65536, MEMORY_OF_A_3090)
    int8 = f"{MEMORY_OF_A_3090} {INT8_CACHE} {INT8_PREFILL}"
    record_setting(run, "int8 cache and prefill", 131072, int8, int8_scores=True)
    with run.attempt("int4 cache"), run.engine(f"{MEMORY_OF_A_3090} {INT4_CACHE} {INT8_PREFILL}") as runner:
        # The longer one leaves just enough of the model's 262,144 positions for the timed rounds.
        record_contexts(run, runner, [131072, 261000], ", int4 cache, int8 prefill")


def answers(run: Run) -> None:
    if run.options().load_format == "dummy":
        raise Skip("Random weights say nothing of acceptance.")
    model = prepare(run.options(), need_tokenizer=True)
    with closing(Runner(model.spec)) as runner:
        timings(run, runner, [run.scaled(CONTEXT)])  # a warm-up that captures the CUDA graphs
        for name, it in time_answers(runner, model, GenerationDefaults(**SAMPLERS), run.scaled(1000)).items():
            figures = {"Tokens": it.tokens, "Rows a round": it.rows_per_round, "Tokens a round": it.tokens_per_round}
            run.record(name, figures | {"Round, ms": it.round_ms, "Tokens/s": it.decode_tokens_per_second})


def filled_length(run: Run, runner: Runner) -> int:
    """Sends a prompt of nearly the whole context, and decodes until the context ends the reply."""
    length = min(runner.plan.max_model_len, run.scaled(262144))
    prompt = random.Random(0).choices(range(runner.spec.target.vocab_size), k=length - ROUNDS)
    return len(prompt) + len(tokens_in(events_of(runner, Request(id=0, prompt=tuple(prompt), max_tokens=ROUNDS))))


def memory(run: Run, one_card: Mapping[str, str] = CACHES) -> None:
    settings = {**one_card, "16 bits, two ranks on one card": f"-tp 2 --devices {run.card()},{run.card()}"}
    for label, flags in settings.items():
        with run.attempt(label), run.engine(f"{DEFAULT_SHARE_OF_A_3090} {flags}") as runner:
            figures = {"Longest context": runner.plan.max_model_len, "Filled to": filled_length(run, runner)}
            run.record(label, figures | {"In use, GiB": used_bytes(runner.spec.devices) / 2**30})
