"""Serves GGUF files with a model's real shape and random blocks, and times llama.cpp on the same files.

Each file (about 19 GB for Gemma-4-31B) is temporary, and is in the page cache when it is read.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ampflash.engine.runner import Runner
from ampflash.startup.prepare import prepare
from gguf_mixes import Mix, q4_k_m, ud_q4_k_xl
from harness import CONTEXT, PREFILL, Json, Run, Skip
from random_gguf import write_gguf
from random_weights import tensors_for, write_weights
from sections.rounds import ONE_ROW, PREFILL_SPEED, SIXTEEN_ROWS, timings
from sections.server import launched


def stored_drafter(run: Run) -> Json:
    """The run's drafter. A dummy one is given weights, since --load-format dummy does not go with a GGUF file."""
    drafter = dict(run.options().speculative_config or {})
    if run.options().load_format == "dummy":
        folder = Path(shutil.copytree(drafter["model"], run.folder / "drafter-of-gguf", dirs_exist_ok=True))
        write_weights(folder, tensors_for(json.loads((folder / "config.json").read_bytes())))
        drafter["model"] = str(folder)
    return drafter


def time_ampflash(run: Run, path: Path, drafter: Json) -> dict[str, float]:
    flags = [flag.replace(run.options().model, str(path)) for flag in run.engine_flags]
    flags += ["--load-format", "gguf", "--language-model-only", "-sc", json.dumps(drafter)]
    with launched(flags) as (_, seconds):  # this autotunes, and the engines below reuse its results
        run.record("ampflash", {"First launch, s": seconds})
    spec = prepare(replace(run, engine_flags=flags).options()).spec
    contexts = [run.scaled(CONTEXT), run.scaled(PREFILL)]
    with closing(Runner(replace(spec, drafter=None, autotune=replace(spec.autotune, prefill="bf16")))) as runner:
        plain, exact = timings(run, runner, contexts)
        run.record("ampflash", {"Weights over the file": runner.plan.weight_bytes / path.stat().st_size})
    with closing(Runner(spec)) as runner:
        drafted, tuned = timings(run, runner, contexts, 16)
    figures = {ONE_ROW: plain.round_ms, SIXTEEN_ROWS: drafted.round_ms}
    figures[PREFILL_SPEED] = tuned.prefill_tokens_per_second
    run.record("ampflash", figures)
    run.record("ampflash, bf16 prefill", {PREFILL_SPEED: exact.prefill_tokens_per_second})
    run.section["model"] = "A GGUF file of the model's shape with its drafter, random weights"
    return figures


def time_llama_cpp(run: Run, path: Path, ours: dict[str, float]) -> None:
    from sections.llama import start_llama_cpp, time_file  # needs llama-cpp-python

    start_llama_cpp(run)
    run.record("llama.cpp", theirs := time_file(run, path))
    ratios = {column: theirs[column] / ours[column] for column in (ONE_ROW, SIXTEEN_ROWS)}
    run.record("Times as fast", ratios | {PREFILL_SPEED: ours[PREFILL_SPEED] / theirs[PREFILL_SPEED]})


def measure(run: Run, mix: Mix) -> None:
    run.need_drafter()
    config = run.config()
    if config.get("model_type") != "gemma4" or len(run.devices()) > 1:
        raise Skip("The file is of Gemma-4, on one rank.")
    path = run.folder / "random.gguf"
    try:
        with ThreadPoolExecutor(1) as meanwhile:
            drafter = meanwhile.submit(stored_drafter, run)
            write_gguf(path, config, mix)
        ours = time_ampflash(run, path, drafter.result())
        with run.attempt("llama.cpp"):
            time_llama_cpp(run, path, ours)
    finally:
        path.unlink(missing_ok=True)


def stock(run: Run) -> None:
    measure(run, q4_k_m)


def mixed(run: Run) -> None:
    measure(run, ud_q4_k_xl)
