"""Measures one request at a time: the speed of decoding and prefill, and memory use."""

from contextlib import closing
from typing import Any

from ampflash.checkpoints.generation import GenerationDefaults
from ampflash.engine.runner import Runner
from ampflash.startup.prepare import prepare
from ampflash.timing import Timing, time_answers, time_requests, used_bytes
from dummy_checkpoints import FP8_TARGET, TARGET
from harness import CONTEXT, MEMORY_OF_A_3090, SAMPLERS, Run, Skip

ROUNDS = 64
INT8_PREFILL, INT8_CACHE = "--prefill-arithmetic int8", "--kv-cache-dtype int8_per_token_head"


def timings(run: Run, runner: Runner, contexts: list[int], **samplers: Any) -> list[Timing]:
    count = run.scaled(ROUNDS)
    found = time_requests(runner, contexts, count, None, GenerationDefaults(**SAMPLERS | samplers))
    if any(timing.rounds < count for timing in found):
        raise ValueError("A request ended early: its context was full, or its logits were not finite.")
    return found


def record_contexts(run: Run, runner: Runner, contexts: list[int], setting: str = "") -> None:
    labels, limit = {}, runner.plan.max_model_len
    for context in map(run.scaled, contexts):
        with run.attempt(label := (f"{context // 1024}K" if context >= 1024 else str(context)) + setting):
            if context + 16 * (run.scaled(ROUNDS) + 2) > limit:
                raise Skip(f"The context holds {limit:,} tokens.")
            labels[context] = label
    for timing in timings(run, runner, list(labels)) if labels else ():
        figures = {"Round, ms": timing.round_ms, "GB read": timing.round_gb, "Floor, ms": timing.floor_ms}
        run.record(labels[timing.context], figures | {"Prefill, tokens/s": timing.prefill_tokens_per_second})


def record_setting(run: Run, setting: str, context: int, flags: str = "", **fields: Any) -> None:
    with run.attempt(setting), run.engine(flags, **fields) as runner:
        record_contexts(run, runner, [context], f", {setting}")


def rounds(run: Run) -> None:
    with run.engine() as runner:
        record_contexts(run, runner, [CONTEXT, 8192, 32768])
        [timing] = timings(run, runner, [run.scaled(CONTEXT)], top_k=0)
        run.record(f"{run.scaled(CONTEXT):,} tokens, no top-k", {"Round, ms": timing.round_ms})
    record_setting(run, "no drafter", CONTEXT, speculative_config=None)
    record_setting(run, "int8", 8192, f"{INT8_PREFILL} --decode-arithmetic int8")
    record_setting(run, "per-token int8 prefill", 8192, "--prefill-arithmetic int8_per_token")
    if run.options().model == str(run.folder / TARGET):
        record_setting(run, "FP8 weights", CONTEXT, model=str(run.folder / FP8_TARGET))


def long_context(run: Run) -> None:
    record_setting(run, "16-bit cache", 65536, MEMORY_OF_A_3090)
    record_setting(run, "int8 cache and prefill", 131072, f"{MEMORY_OF_A_3090} {INT8_CACHE} {INT8_PREFILL}")


def answers(run: Run) -> None:
    if run.options().load_format == "dummy":
        raise Skip("Random weights say nothing of acceptance.")
    model = prepare(run.options(), need_tokenizer=True)
    with closing(Runner(model.spec)) as runner:
        timings(run, runner, [run.scaled(CONTEXT)])  # a warm-up that captures the CUDA graphs
        for name, it in time_answers(runner, model, GenerationDefaults(**SAMPLERS), run.scaled(1000)).items():
            figures = {"Tokens": it.tokens, "Rows a round": it.rows_per_round, "Tokens a round": it.tokens_per_round}
            run.record(name, figures | {"Round, ms": it.round_ms, "Tokens/s": it.decode_tokens_per_second})


def memory(run: Run) -> None:
    two_ranks = f"-tp 2 --devices {run.card()},{run.card()}"
    for label, flags in {"16 bits": "", "int8": INT8_CACHE, "16 bits, two ranks on one card": two_ranks}.items():
        with run.attempt(label), run.engine(f"{MEMORY_OF_A_3090} --max-num-batched-tokens 4096 {flags}") as runner:
            timings(run, runner, [run.scaled(8192)])
            used = used_bytes(runner.spec.devices) / 2**30
            run.record(label, {"Longest context": runner.plan.max_model_len, "In use, GiB": used})
