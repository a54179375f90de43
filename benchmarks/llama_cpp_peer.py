"""Times llama.cpp on a stand-in's shape, with random 4-bit weights, for comparison with `ampflash bench`.

    CMAKE_ARGS=-DGGML_CUDA=on pip install llama-cpp-python gguf
    python benchmarks/llama_cpp_peer.py stand-ins/gemma-4-31B-it-int4-AutoRound

The GGUF file, 18 GB for the 31B, is written to a temporary folder. A round here is the model's pass with logits for
every row, with no drafter and no sampling.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np

Kind = gguf.GGMLQuantizationType
Json = dict[str, Any]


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
    """Blocks to repeat. Each starts with its fp16 scale; Q4_K's minimum follows, and here centres the weights."""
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
        """Forgets the positions from `first` on, and times computing `rows` of them."""
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.handle), 0, first, -1)
        self.batch.n_tokens = rows
        for row in range(rows):
            self.batch.token[row], self.batch.pos[row] = (first + row) * 7919 % 1000, first + row
            self.batch.n_seq_id[row], self.batch.seq_id[row][0] = 1, 0
            self.batch.logits[row] = row >= rows - logit_rows
        start = time.perf_counter()
        if llama.llama_decode(self.handle, self.batch) != 0:
            raise SystemExit("llama.cpp refused a batch")
        llama.llama_synchronize(self.handle)
        elapsed = time.perf_counter() - start
        if not np.isfinite(llama.llama_get_logits_ith(self.handle, -1)[0]):
            raise SystemExit("the random weights gave logits that are not finite")
        return elapsed

    def close(self) -> None:
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.handle)


def report(path: Path, arguments: argparse.Namespace) -> None:
    parameters = llama.llama_model_default_params()
    parameters.n_gpu_layers = 0 if arguments.cpu else 999
    model = llama.llama_model_load_from_file(bytes(path), parameters)
    if not model:
        raise SystemExit("llama.cpp could not load the model")
    for chunk in arguments.chunks:
        context = Context(model, max(arguments.prefill, arguments.context + 16), chunk)
        context.seconds(0, arguments.context, 1)
        for rows in (1, 16) if chunk == arguments.chunks[0] else ():
            times = [context.seconds(arguments.context, rows, rows) for _ in range(arguments.rounds)]
            print(f"{rows} rows at {arguments.context} tokens: {1000 * statistics.median(times):.2f} ms")
        speed = arguments.prefill / context.seconds(0, arguments.prefill, 1)
        print(f"prefill of {arguments.prefill} in chunks of {chunk}: {speed:.1f} tokens/s")
        context.close()
    llama.llama_model_free(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stand_in", type=Path)
    parser.add_argument("--weights", choices=("Q4_0", "Q4_K"), default="Q4_0")
    parser.add_argument("--context", type=int, default=1024, help="tokens before the rounds")
    parser.add_argument("--rounds", type=int, default=32)
    parser.add_argument("--prefill", type=int, default=8192)
    parser.add_argument("--chunks", type=int, nargs="+", default=[512, 2048], help="prefill is timed with each")
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # llama.cpp would still send prefill's products to a card
    config = json.loads((arguments.stand_in / "config.json").read_bytes())["text_config"]
    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "random.gguf"
        write_gguf(path, config, Kind[arguments.weights])
        report(path, arguments)


if __name__ == "__main__":
    main()
