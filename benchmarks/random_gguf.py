"""Writes GGUF files with a model's real shape and random blocks, for timing."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf_mixes import Kind, Mix, add_gemma_vocabulary
from random_weights import Json

Tensors = Iterator[tuple[str, tuple[int, ...], Kind]]


def mlp_width(config: Json) -> int:
    return int(config.get("shared_expert_intermediate_size") or config["intermediate_size"])


def attention_shape(config: Json, layer_type: str) -> tuple[int, int]:
    if layer_type == "full_attention":
        return config["num_global_key_value_heads"], config["global_head_dim"]
    return config["num_key_value_heads"], config["head_dim"]


def expert_tensors(config: Json, prefix: str, kind: Kind) -> Tensors:
    """Gate and up are one tensor, which is llama.cpp's faster layout."""
    experts, width, hidden = config["num_experts"], config["moe_intermediate_size"], config["hidden_size"]
    yield f"{prefix}ffn_gate_inp", (experts, hidden), Kind.F32
    yield f"{prefix}ffn_gate_up_exps", (experts, 2 * width, hidden), kind
    yield f"{prefix}ffn_down_exps", (experts, hidden, width), kind


def gemma_tensors(config: Json, kind: Kind) -> Tensors:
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
        if config.get("enable_moe_block"):
            yield from expert_tensors(config, f"blk.{index}.", kind)
            vectors |= dict.fromkeys(("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"), hidden)
            vectors |= {"ffn_gate_inp.scale": hidden, "ffn_down_exps.scale": config["num_experts"]}
        yield from ((f"blk.{index}.{name}", shape, kind) for name, shape in matrices.items())
        yield from ((f"blk.{index}.{name}", (length,), Kind.F32) for name, length in vectors.items())


def describe_gemma(writer: gguf.GGUFWriter, config: Json) -> None:
    layer_types = config["layer_types"]
    writer.add_embedding_length_per_layer_input(0)
    writer.add_head_count_kv([attention_shape(config, layer_type)[0] for layer_type in layer_types])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([layer_type == "sliding_attention" for layer_type in layer_types])
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        writer.add_uint32(f"gemma4.{key}", config["global_head_dim"])
        writer.add_uint32(f"gemma4.{key}_swa", config["head_dim"])


def qwen_tensors(config: Json, kind: Kind) -> Tensors:
    """The LM head gets `kind` too, for a fair comparison: in most rounds ampflash reads only 4 bits of its head."""
    hidden, width, size = config["hidden_size"], mlp_width(config), config["head_dim"]
    attended, cached = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    heads, linear_size = config["linear_num_value_heads"], config["linear_key_head_dim"]
    channels = (2 * config["linear_num_key_heads"] + heads) * linear_size
    mlp = {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}
    matrices = {
        "full_attention": {
            "attn_q": (2 * attended, hidden),
            "attn_k": (cached, hidden),
            "attn_v": (cached, hidden),
            "attn_output": (hidden, attended),
        },
        "linear_attention": {
            "attn_qkv": (channels, hidden),
            "attn_gate": (heads * linear_size, hidden),
            "ssm_alpha": (heads, hidden),
            "ssm_beta": (heads, hidden),
            "ssm_out": (hidden, heads * linear_size),
        },
    }
    norms = {"attn_norm": (hidden,), "post_attention_norm": (hidden,)}
    floats: dict[str, dict[str, tuple[int, ...]]] = {
        "full_attention": {"attn_q_norm": (size,), "attn_k_norm": (size,)},
        "linear_attention": {
            "ssm_conv1d": (channels, config["linear_conv_kernel_dim"]),
            "ssm_norm": (linear_size,),
            "ssm_dt": (heads,),
            "ssm_a": (heads,),
        },
    }
    if "num_experts" in config:
        mlp = {f"{name}_shexp": shape for name, shape in mlp.items()}
        norms["ffn_gate_inp_shexp"] = (hidden,)
    yield from ((name, (config["vocab_size"], hidden), kind) for name in ("token_embd", "output"))
    yield "output_norm", (hidden,), Kind.F32
    for index, layer_type in enumerate(config["layer_types"]):
        yield from ((f"blk.{index}.{name}", shape, kind) for name, shape in (matrices[layer_type] | mlp).items())
        yield from ((f"blk.{index}.{name}", shape, Kind.F32) for name, shape in (floats[layer_type] | norms).items())
        if "num_experts" in config:
            yield from expert_tensors(config, f"blk.{index}.", kind)


def describe_qwen(writer: gguf.GGUFWriter, config: Json) -> None:
    rope = config["rope_parameters"]
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


# For each `model_type`: its name in GGUF, and the functions that write its own keys and list its tensors.
ARCHITECTURES = {
    "gemma4": ("gemma4", describe_gemma, gemma_tensors),
    "qwen3_5": ("qwen35", describe_qwen, qwen_tensors),
    "qwen3_5_moe": ("qwen35moe", describe_qwen, qwen_tensors),
}
SUFFIXES = {"ssm_dt": ".bias", "ssm_a": "", "scale": ""}  # all other tensors' names end in ".weight"


# The largest fp16 scale of a random block, chosen to give weights of about 0.02. A second number is the block's
# largest minimum, chosen so that the weights average zero.
SCALES = {
    Kind.Q4_0: [5e-3],
    Kind.Q8_0: [3e-4],
    Kind.Q3_K: [6e-4],
    Kind.Q4_K: [1e-4, 7.5e-4],
    Kind.Q5_K: [5e-5, 7.75e-4],
    Kind.Q6_K: [2e-5],
    Kind.IQ3_S: [2e-4],
    Kind.IQ4_NL: [4e-4],
    Kind.IQ4_XS: [2e-5],
}


def random_pool(kind: Kind) -> memoryview:
    """Random GGUF blocks to repeat."""
    random, blocks = np.random.default_rng(0), 100_003
    if kind == Kind.F32:
        return memoryview(random.uniform(0.4, 0.6, blocks).astype("<f4").tobytes())
    pool = random.integers(0, 256, (blocks, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    scales = (random.uniform(-1, 1, (blocks, 1)) * SCALES[kind]).astype("<f2").view(np.uint8)
    pool[:, slice(-2, None) if kind in (Kind.Q3_K, Kind.Q6_K) else slice(scales.shape[1])] = scales
    return memoryview(pool.tobytes())


def write_gguf(path: Path, whole_config: Json, kind: Kind | Mix) -> None:
    """A file of one `kind` is only for llama.cpp. One of a mix also has Gemma's vocabulary, and can be served."""
    architecture, describe, tensors = ARCHITECTURES[whole_config["model_type"]]
    writer, config = gguf.GGUFWriter(path, architecture), whole_config["text_config"]
    if isinstance(kind, Kind):
        listed = list(tensors(config, kind))
        writer.add_tokenizer_model("none")
    else:
        listed = list(tensors(config, Kind.Q4_K))
        mixed = kind([name for name, _, usual in listed if usual != Kind.F32])
        listed = [(name, shape, mixed.get(name, usual)) for name, shape, usual in listed]
        add_gemma_vocabulary(writer, config["vocab_size"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(len(config["layer_types"]))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(mlp_width(config))
    if config.get("num_experts"):
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config.get("top_k_experts") or config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_expert_shared_feed_forward_length(mlp_width(config))
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    describe(writer, config)
    pools = {pooled: random_pool(pooled) for pooled in {Kind.Q4_0, *(wanted for _, _, wanted in listed)}}
    # `ssm_a` scales the logarithm of each decay. It must be negative, or the recurrent state overflows.
    decays = memoryview((-np.frombuffer(pools[Kind.F32], "<f4")).tobytes())
    # With only positive weights, a router would send all tokens to the same few experts.
    routers = memoryview((np.frombuffer(pools[Kind.F32], "<f4") - np.float32(0.5)).tobytes())
    # Gemma's global layers apply RoPE to a quarter of their dimensions. A huge divisor turns it off for the rest.
    divisors = np.repeat(np.array([1, 1e30, 1e30, 1e30], "<f4"), config.get("global_head_dim", 0) // 8)
    own_pools = {"ssm_a": decays, "ffn_gate_inp": routers, "rope_freqs": memoryview(divisors.tobytes())}
    contents = []
    for name, shape, wanted in listed:
        # Q4_K's blocks of 256 do not divide the 26B's widths.
        tensor_kind = wanted if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0 else Kind.Q4_0
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, tensor_kind)))
        module = name.rpartition(".")[2]
        writer.add_tensor_info(name + SUFFIXES.get(module, ".weight"), shape, np.dtype("<f4"), size, tensor_kind)
        contents.append((own_pools.get(module, pools[tensor_kind]), size))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        for pool, size in contents:
            file.write(bytes(-file.tell() % writer.data_alignment))
            for done in range(0, size, len(pool)):
                file.write(pool[: size - done])
