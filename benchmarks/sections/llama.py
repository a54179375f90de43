"""Times llama.cpp and ampflash on the same model shape, with random 4-bit weights.

The GGUF file (18 GB for Gemma-4-31B) is temporary. llama.cpp's logits are only checked to be finite.
"""

import os
import statistics
import time
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from ampflash.startup.devices import CPU
from harness import CONTEXT, PREFILL, Run, Skip
from llama_cpp._logger import set_verbose
from random_gguf import ARCHITECTURES, Kind, write_gguf
from sections.rounds import INT8_PREFILL, ONE_ROW, PREFILL_SPEED, SIXTEEN_ROWS, timings

CHUNKS, ROUNDS = (512, 2048), 32


class Context:
    def __init__(self, model: Any, tokens: int, chunk: int) -> None:
        parameters = llama.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = tokens
        parameters.n_ubatch = chunk
        parameters.n_threads = parameters.n_threads_batch = len(os.sched_getaffinity(0))
        parameters.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        parameters.swa_full = False
        self.handle = llama.llama_init_from_model(model, parameters)
        self.batch = llama.llama_batch_init(tokens, 0, 1)

    def seconds(self, first: int, rows: int, logit_rows: int) -> float:
        """Drops the cached positions from `first` on, and times a pass over the next `rows`.

        A recurrent state cannot drop just its last positions, so its rows are appended.
        """
        memory = llama.llama_get_memory(self.handle)
        llama.llama_memory_seq_rm(memory, 0, first, -1)
        first = llama.llama_memory_seq_pos_max(memory, 0) + 1
        self.batch.n_tokens = rows
        for row in range(rows):
            self.batch.token[row], self.batch.pos[row] = (first + row) * 7919 % 1000, first + row
            self.batch.n_seq_id[row], self.batch.seq_id[row][0] = 1, 0
            self.batch.logits[row] = row >= rows - logit_rows
        start = time.perf_counter()
        if llama.llama_decode(self.handle, self.batch) != 0:
            raise ValueError("llama.cpp refused a batch")
        llama.llama_synchronize(self.handle)
        elapsed = time.perf_counter() - start
        if not np.isfinite(llama.llama_get_logits_ith(self.handle, -1)[0]):
            raise ValueError("the random weights gave logits that are not finite")
        return elapsed

    def close(self) -> None:
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.handle)


def time_file(run: Run, path: Path) -> dict[str, float]:
    parameters = llama.llama_model_default_params()
    parameters.n_gpu_layers = 0 if CPU in run.devices() else 999
    parameters.split_mode, parameters.main_gpu = llama.LLAMA_SPLIT_MODE_NONE, run.devices()[0]  # -1 is the CPU here too
    if not (model := llama.llama_model_load_from_file(bytes(path), parameters)):
        raise Skip("llama.cpp could not load the model.")
    depth, prefill, round_ms, speeds = run.scaled(CONTEXT), run.scaled(PREFILL), [], []
    for chunk in CHUNKS:
        context = Context(model, prefill, chunk)
        if not context.handle:  # chunks of this size do not fit the card
            break
        context.seconds(0, depth, 1)
        for rows in () if round_ms else (1, 16):
            times = [context.seconds(depth, rows, rows) for _ in range(run.scaled(ROUNDS))]
            round_ms.append(1000 * statistics.median(times))
        speeds.append(prefill / context.seconds(0, prefill, 1))
        context.close()
    llama.llama_model_free(model)
    if not speeds:
        raise Skip("llama.cpp's cache does not fit.")
    return dict(zip((ONE_ROW, SIXTEEN_ROWS, PREFILL_SPEED), (*round_ms, max(speeds)), strict=True))


def start_llama_cpp(run: Run) -> None:
    set_verbose(False)  # printing its debug log would count in its times
    llama.llama_backend_init()
    if not (CPU in run.devices() or llama.llama_supports_gpu_offload()):
        raise Skip("llama-cpp-python was built without CUDA.")


def beside_llama_cpp(run: Run, kinds: tuple[Kind, ...] = (Kind.Q4_0, Kind.Q4_K)) -> None:
    config = run.config()
    if config.get("model_type") not in ARCHITECTURES or len(run.devices()) > 1:
        raise Skip("The comparison is for Gemma-4 or Qwen3.5, on one rank.")
    start_llama_cpp(run)
    path = run.folder / "random.gguf"
    for kind in kinds:
        with run.attempt(label := f"llama.cpp, {kind.name}"):
            write_gguf(path, config, kind)
            run.record(label, time_file(run, path))
        path.unlink(missing_ok=True)
    depth, prefill = run.scaled(CONTEXT), run.scaled(PREFILL)
    with run.engine(speculative_config=None) as runner:
        short, long = timings(run, runner, [depth, prefill])
        run.record("ampflash", {ONE_ROW: short.round_ms, PREFILL_SPEED: long.prefill_tokens_per_second})
    with run.engine(INT8_PREFILL) as runner:
        drafter = runner.spec.drafter
        short, long = timings(run, runner, [depth, prefill], 16 if drafter and drafter.drafts_trees else None)
        run.record("ampflash", {SIXTEEN_ROWS: short.round_ms if short.rows_per_round == 16 else None})
        run.record("ampflash, int8 prefill", {PREFILL_SPEED: long.prefill_tokens_per_second})
