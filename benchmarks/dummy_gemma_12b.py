"""The configs of Gemma-4-12B, in the two formats that ./run.sh picks, and of its assistant, for --load-format dummy."""

from random_weights import Json

INT4_12B, INT8_12B = "gemma-4-12B-it-qat-w4a16-ct", "gemma-4-12B-it-int8-AutoRound"
ASSISTANT_12B = "gemma-4-12B-it-assistant"
_TEXT: Json = {
    "model_type": "gemma4_unified_text",
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
}
_TARGET: Json = {
    "model_type": "gemma4_unified",
    "text_config": _TEXT
    | {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "final_logit_softcapping": 30.0},
    "vision_config": {"mm_embed_dim": 3840, "mm_posemb_size": 1120},
}
_INT4: Json = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
    "ignore": ["lm_head", "re:.*vision.*"],
}
_INT8: Json = {"quant_method": "auto-round", "bits": 8, "group_size": 128, "sym": True}
CONFIGS_12B: dict[str, Json] = {
    INT4_12B: _TARGET | {"quantization_config": _INT4},
    INT8_12B: _TARGET | {"quantization_config": _INT8},
    ASSISTANT_12B: {
        "model_type": "gemma4_unified_assistant",
        "backbone_hidden_size": 3840,
        "text_config": _TEXT | {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 4},
    },
}
