"""Measures Qwen3.8-27B with its DFlash2 drafter: rounds, prefill, a filled context, and llama.cpp beside it."""

from harness import CONTEXT, PREFILL, Run, Skip, forced_acceptance
from sections import rounds as generic
from sections.rounds import INT4_CACHE, INT8_PREFILL, record_contexts, record_setting

GOALS = {
    "1K, no drafter": {"Goal, ms": 5.8},
    "1K, 8 rows": {"Goal, ms": 6.8},
    "1K, 16 rows": {"Goal, ms": 7.2},
    "8K, 16 rows": {"Goal, tokens/s": 7500},
    "8K, int8 prefill": {"Goal, tokens/s": 11500},
}


def need_qwen(run: Run) -> None:
    if run.config().get("model_type") != "qwen3_5":
        raise Skip("The section is for dense Qwen3.5 models and their successors.")


def rounds(run: Run) -> None:
    need_qwen(run)
    record_setting(run, "no drafter", CONTEXT, speculative_config=None)
    with run.attempt("With the drafter"), run.engine() as runner:
        record_contexts(run, runner, [CONTEXT], ", 8 rows", 8)
        record_contexts(run, runner, [CONTEXT, PREFILL, 32768], ", 16 rows", 16)
    record_setting(run, "a chain of 8 rows, 4 tokens a round forced", CONTEXT, forced_acceptance(4))
    record_setting(run, "int8 prefill", PREFILL, INT8_PREFILL)
    record_setting(run, "MTP, a chain of 3", CONTEXT, speculative_config={"method": "mtp", "num_speculative_tokens": 3})
    for label in GOALS.keys() & run.section["rows"].keys():
        run.record(label, GOALS[label])


def memory(run: Run) -> None:
    need_qwen(run)
    generic.memory(run, {"int4": INT4_CACHE})


def beside_llama_cpp(run: Run) -> None:
    need_qwen(run)
    from sections import llama  # only this section needs llama-cpp-python

    llama.beside_llama_cpp(run)
