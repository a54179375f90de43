"""Measures a model with experts: rounds beside the distinct experts that they read, prefill, and a filled context."""

from ampflash.engine.runner import Runner
from ampflash.specs.models import ExpertsSpec
from ampflash.startup.prepare import prepare
from harness import CONTEXT, PREFILL, Run, Skip
from sections import rounds as generic
from sections.rounds import INT8_CACHE, timings

PLAIN_GOALS = {"gemma4": 2.4, "qwen3_5": 2.8}
PREFILL_GOAL = 20_000


def family_of(run: Run) -> str:
    decoder = prepare(run.options()).spec.target.decoder
    if not isinstance(decoder.layers[0].feed_forward, ExpertsSpec):
        raise Skip("The section is for models with experts.")
    return decoder.family


def record_round(run: Run, runner: Runner, label: str, rows: int | None = None) -> None:
    before = runner.stats()
    [timing] = timings(run, runner, [run.scaled(CONTEXT)], rows)
    after = runner.stats()
    experts = (after.distinct_experts - before.distinct_experts) / (after.rounds - before.rounds)
    run.record(label, {"Round, ms": timing.round_ms, "Distinct experts": experts})


def rounds(run: Run) -> None:
    family = family_of(run)
    with run.attempt(label := "1K, no drafter"), run.engine(speculative_config=None) as runner:
        record_round(run, runner, label)
        run.record(label, {"Goal, ms": PLAIN_GOALS[family]})
    with run.attempt("With the drafter"), run.engine() as runner:
        for rows in (4, 8, 16):
            record_round(run, runner, f"1K, {rows} rows", rows)
        [timing] = timings(run, runner, [run.scaled(PREFILL)])
        run.record("8K", {"Prefill, tokens/s": timing.prefill_tokens_per_second, "Goal, tokens/s": PREFILL_GOAL})


def memory(run: Run) -> None:
    generic.memory(run, {"16 bits": ""} if family_of(run) == "gemma4" else {"int8": INT8_CACHE})


def beside_llama_cpp(run: Run) -> None:
    family_of(run)
    # Only this section needs gguf and llama-cpp-python.
    from random_gguf import Kind
    from sections import llama

    llama.beside_llama_cpp(run, (Kind.Q4_0,))
