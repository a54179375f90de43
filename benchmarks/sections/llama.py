"""Times llama.cpp and ampflash on the same model shape, with random 4-bit weights.

The GGUF file (18 GB for Gemma-4-31B) is temporary. llama.cpp's logits are only checked to be finite.
"""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
from ampflash.checkpoints.locate import open_model
from ampflash.startup.devices import CPU
from harness import CONTEXT, Json, Run, Skip
from sections.rounds import INT8_PREFILL, timings

Kind = gguf.GGMLQuantizationType
PREFILL, CHUNKS, ROUNDS = 8192, (512, 2048), 32
COLUMNS = ("1 row at 1K, ms", "16 rows at 1K, ms", "Prefill of 8K, tokens/s")


def attention_shape(config: Json, layer_type: str) -> tuple[int, int]:
    if layer_type == "full_attention":
        return config["num_global_key_value_heads"], config["global_head_dim"]
    return config["num_key_value_heads"], config["head_dim"]


def tensors(config: Json, kind: Kind) -> Iterator[tuple[str, tuple[int, ...], Kind]]:
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    yield "token_embd", (config["vocab_size"], hidden), Kind.Q8_0
    yield "output_norm", (hidden,), Kind.F32
    yield "rope_freqs", (config["global_head_dim"] // 2,), Kind.F32
    for index, layer_type in enumerate(config["layer_types"]):
        kv_heads, size = attention_shape(config, layer_type)
        matrices = {
            "attn_q": (heads * size, hidden),
            "attn_k": (kv_heads * size, hidden),
            "attn_v": (kv_heads * size, hidden),
            "attn_output": (hidden, heads * size),
            "ffn_gate": (width, hidden),
            "ffn_up": (width, hidden),
            "ffn_down": (hidden, width),
        }
        if layer_type == "full_attention":
            del matrices["attn_v"]
        vectors = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), hidden)
        vectors |= {"attn_q_norm": size, "attn_k_norm": size, "layer_output_scale": 1}
        yield from ((f"blk.{index}.{name}", shape, kind) for name, shape in matrices.items())
        yield from ((f"blk.{index}.{name}", (length,), Kind.F32) for name, length in vectors.items())


def random_pool(kind: Kind) -> memoryview:
    """Random GGUF blocks to repeat. Each starts with an fp16 scale; in Q4_K a second one centres the weights."""
    random, blocks = np.random.default_rng(0), 100_003
    if kind == Kind.F32:
        return memoryview(random.uniform(0.4, 0.6, blocks).astype("<f4").tobytes())
    pool = random.integers(0, 256, (blocks, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    scales = (
        random.uniform(-1, 1, (blocks, 1)) * ({Kind.Q4_0: [5e-3], Kind.Q4_K: [1e-4, 7.5e-4], Kind.Q8_0: [3e-4]}[kind])
    )
    pool[:, : 2 * scales.shape[1]] = scales.astype("<f2").view(np.uint8)
    return memoryview(pool.tobytes())


def describe(writer: gguf.GGUFWriter, config: Json) -> None:
    layer_types = config["layer_types"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(len(layer_types))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_embedding_length_per_layer_input(0)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv([attention_shape(config, layer_type)[0] for layer_type in layer_types])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([layer_type == "sliding_attention" for layer_type in layer_types])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        writer.add_uint32(f"gemma4.{key}", config["global_head_dim"])
        writer.add_uint32(f"gemma4.{key}_swa", config["head_dim"])


def write_gguf(path: Path, config: Json, kind: Kind) -> None:
    writer = gguf.GGUFWriter(path, "gemma4")
    describe(writer, config)
    contents = []
    for name, shape, tensor_kind in tensors(config, kind):
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, tensor_kind)))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("<f4"), size, tensor_kind)
        contents.append((tensor_kind, size))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    pools = {pooled: random_pool(pooled) for pooled in (kind, Kind.Q8_0, Kind.F32)}
    with path.open("ab") as file:
        for tensor_kind, size in contents:
            file.write(bytes(-file.tell() % writer.data_alignment))
            for done in range(0, size, len(pools[tensor_kind])):
                file.write(pools[tensor_kind][: size - done])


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
        """Drops the cached positions from `first` on, and times a pass over the next `rows`."""
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.handle), 0, first, -1)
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
    return dict(zip(COLUMNS, (*round_ms, max(speeds)), strict=True))


def beside_llama_cpp(run: Run) -> None:
    options, on_cpu = run.options(), CPU in run.devices()
    config = open_model(options.model, options.revision, options.download_dir).config()
    if config.get("model_type") != "gemma4" or len(run.devices()) > 1:
        raise Skip("The comparison is for Gemma-4 on one rank.")
    llama.llama_backend_init()
    if not (on_cpu or llama.llama_supports_gpu_offload()):
        raise Skip("llama-cpp-python was built without CUDA.")
    path = run.folder / "random.gguf"
    for kind in (Kind.Q4_0, Kind.Q4_K):
        with run.attempt(label := f"llama.cpp, {kind.name}"):
            write_gguf(path, config["text_config"], kind)
            run.record(label, time_file(run, path))
        path.unlink(missing_ok=True)
    depth, prefill = run.scaled(CONTEXT), run.scaled(PREFILL)
    with run.engine(speculative_config=None) as runner:
        short, long = timings(run, runner, [depth, prefill])
        run.record("ampflash", {COLUMNS[0]: short.round_ms, COLUMNS[2]: long.prefill_tokens_per_second})
    with run.engine(INT8_PREFILL) as runner:
        short, long = timings(run, runner, [depth, prefill])
        run.record("ampflash", {COLUMNS[1]: short.round_ms if short.rows_per_round == 16 else None})
        run.record("ampflash, int8 prefill", {COLUMNS[2]: long.prefill_tokens_per_second})
