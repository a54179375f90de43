"""Translates GGUF files of Gemma-4 and of its assistant drafter into transformers' configs and tensor names."""

from pydantic import Field

from ampflash.checkpoints.decoder import Count, Size
from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.decoder import DecoderSettings, Translation, layer_types
from ampflash.checkpoints.gguf.tensor_names import (
    HEAD_NORMS,
    LAYER,
    decoder_names,
    renamed,
    stacked_experts,
    with_separate_qkv,
)
from ampflash.errors import StartupError
from ampflash.schema import Json, Many

_PREFIX = "model.language_model."
_LAYER = {
    **LAYER,
    **HEAD_NORMS,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "layer_output_scale.weight": "layer_scalar",
    # Per-layer embeddings, in E2B and E4B
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    # Experts, in the 26B
    **stacked_experts("experts"),
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # in Ollama's files
}
_NAMES = decoder_names(_PREFIX, _LAYER) | {
    "per_layer_token_embd": f"{_PREFIX}embed_tokens_per_layer",
    "per_layer_model_proj": f"{_PREFIX}per_layer_model_projection",
    "per_layer_proj_norm": f"{_PREFIX}per_layer_projection_norm",
}
_ASSISTANT_NAMES = decoder_names("model.", _LAYER) | {
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}
_UNROTATED = 1e29  # a RoPE frequency divisor above this means that its pair of dimensions is not rotated


class _Settings(DecoderSettings):
    """`head_dim` and `rope_theta` apply to the global layers. Sliding layers have their own, named `sliding_*`."""

    rope_theta: float = Field(default=1e6, alias="rope.freq_base")
    sliding: Many[bool] = Field(alias="attention.sliding_window_pattern", max_length=2**10)
    sliding_window: Size = Field(alias="attention.sliding_window")
    sliding_head_dim: Count = Field(alias="attention.key_length_swa")
    sliding_rope_theta: float = Field(default=1e4, alias="rope.freq_base_swa")
    shared_kv_layers: int = Field(default=0, alias="attention.shared_kv_layers")
    embedding_length_per_layer_input: int = 0
    final_logit_softcapping: float = 0.0


class _AssistantSettings(_Settings):
    embedding_length_out: Size


def translate_gemma4(contents: Contents) -> Translation:
    settings = contents.settings(_Settings)
    text = _text_config(contents, settings)
    tensors = with_separate_qkv(contents)
    first_global = next((index for index, is_sliding in enumerate(settings.sliding) if not is_sliding), 0)
    text["attention_k_eq_v"] = f"blk.{first_global}.attn_v.weight" not in tensors
    # A GGUF file does not say whether an image's tokens attend to each other in both directions. They do in all models
    # but E2B and E4B, which are the ones with per-layer embeddings.
    text["use_bidirectional_attention"] = None if settings.embedding_length_per_layer_input else "vision"
    if settings.expert_count:
        text |= {
            "enable_moe_block": True,
            "num_experts": settings.expert_count,
            "top_k_experts": settings.expert_used_count,
            "moe_intermediate_size": settings.expert_feed_forward_length,
        }
    # The 12B writes image and audio tokens into its text, so checkpoints/generation.py suppresses them for its
    # `model_type`, "gemma4_unified". A GGUF file does not record that type, so recognize the 12B by its size.
    model_type = "gemma4_unified" if (settings.block_count, settings.embedding_length) == (48, 3840) else "gemma4"
    return Translation({"model_type": model_type, "text_config": text}, tuple(renamed(contents, tensors, _NAMES)))


def translate_assistant(contents: Contents) -> Translation:
    settings = contents.settings(_AssistantSettings)
    text = _text_config(contents, settings)
    config = {
        "model_type": "gemma4_assistant",
        "text_config": text,
        "backbone_hidden_size": settings.embedding_length_out,
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    # The small models' assistants have `masked_embd_*` tensors, which limit drafting to some clusters of the
    # vocabulary. Drop them and draft from the whole vocabulary, as llama.cpp does.
    tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.startswith("masked_embd_")}
    return Translation(config, tuple(renamed(contents, tensors, _ASSISTANT_NAMES)))


def _text_config(contents: Contents, settings: _Settings) -> Json:
    widths, kv_heads = map(settings.by_layer, (settings.feed_forward_length, settings.kv_heads or settings.heads))
    layers = {
        index: {"head_dim": settings.sliding_head_dim if sliding else settings.head_dim, "num_key_value_heads": count}
        for index, (sliding, count) in enumerate(zip(settings.sliding, kv_heads, strict=False))
    }
    global_rope = settings.rope() | {
        "rope_type": "proportional",
        "partial_rotary_factor": _rotated_share(contents, settings.head_dim),
    }
    return settings.target_config(contents) | {
        "layer_types": layer_types(settings.sliding),
        "per_layer_config": layers,
        "sliding_window": settings.sliding_window,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": settings.sliding_rope_theta},
            "full_attention": global_rope,
        },
        "final_logit_softcapping": settings.final_logit_softcapping,
        "hidden_size_per_layer_input": settings.embedding_length_per_layer_input,
        "num_kv_shared_layers": settings.shared_kv_layers,
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
    }


def _rotated_share(contents: Contents, head_dim: int) -> float:
    """The share of a global layer's head dimensions that RoPE rotates.

    The file has a frequency divisor for each pair of dimensions: 1 if the pair is rotated, and a huge number if not.
    """
    if (divisors := contents.rope_divisors(head_dim)) is None:
        return 0.25
    rotated = divisors.count(1.0)
    if not all(divisor > _UNROTATED for divisor in divisors[rotated:]):
        raise StartupError(f"{contents.origin} has rope_freqs that are not those of Gemma-4. Convert the model again.")
    return rotated / len(divisors)
