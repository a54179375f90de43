"""The configs of Qwen3.8-27B in int4 and of its DFlash2 drafter, for --load-format dummy."""

from random_weights import Json

QWEN_TARGET, QWEN_DRAFTER = "Qwen3.8-27B-int4-AutoRound", "Qwen3.8-27B-DFlash2"
_SHARED: Json = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_TEXT: Json = _SHARED | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}
_VISION: Json = {
    "model_type": "qwen3_5",
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "out_hidden_size": _SHARED["hidden_size"],
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_AUTO_ROUND: Json = {
    "quant_method": "auto-round",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "block_name_to_quantize": "model.language_model.layers",
    "extra_config": {f"linear_attn.in_proj_{gate}": {"bits": 16} for gate in "ab"},
}
_DFLASH2: Json = _SHARED | {
    "architectures": ["DFlash2DraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 5,
    "sliding_window": 2048,
    "use_sliding_window": True,
    "is_causal": False,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": {"rope_theta": 1e7},
    "num_target_layers": 64,
    "dflash_config": {
        "block_size": 8,
        "conv_group_size": 16,
        "conv_kernel_size": 2,
        "mask_token_id": 248070,
        "selector_rank": 256,
        "selector_top_k": 16,
        "target_layer_ids": [5, 19, 33, 47, 61],
    },
}
QWEN_CONFIGS: dict[str, Json] = {
    QWEN_TARGET: {
        "model_type": "qwen3_5",
        "text_config": _TEXT,
        "vision_config": _VISION,
        "image_token_id": 248056,
        "vision_start_token_id": 248053,
        "vision_end_token_id": 248054,
        "quantization_config": _AUTO_ROUND,
    },
    QWEN_DRAFTER: _DFLASH2,
}
