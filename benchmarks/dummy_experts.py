"""The configs of Gemma-4-26B-A4B and Qwen3.6-35B-A3B in int4, and of their drafters, for --load-format dummy."""

from dummy_qwen import QWEN_CONFIGS, QWEN_DRAFTER, QWEN_TARGET
from random_weights import Json

GEMMA_26B, GEMMA_26B_DRAFTER = "gemma-4-26B-A4B-it-int4-AutoRound", "gemma-4-26B-A4B-it-assistant"
QWEN_35B, QWEN_35B_DRAFTER = "Qwen3.6-35B-A3B-int4-AutoRound", "Qwen3.6-35B-A3B-DFlash"


def _gemma_configs(dense: Json) -> dict[str, Json]:
    shared = dense["text_config"] | {
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
    }
    target = shared | {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 30,
        "layer_types": shared["layer_types"][:30],
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    }
    assistant = shared | {
        "hidden_size": 1024,
        "intermediate_size": 8192,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 4,
        "layer_types": shared["layer_types"][2:6],
        "final_logit_softcapping": None,
    }
    return {
        GEMMA_26B: dense | {"text_config": target},
        GEMMA_26B_DRAFTER: {
            "architectures": ["Gemma4AssistantForCausalLM"],
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": target["hidden_size"],
            "use_ordered_embeddings": False,
            "text_config": assistant,
        },
    }


def _qwen_configs() -> dict[str, Json]:
    dense = QWEN_CONFIGS[QWEN_TARGET]
    text = dense["text_config"] | {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "intermediate_size": None,
        "num_hidden_layers": 40,
        "layer_types": dense["text_config"]["layer_types"][:40],
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    vision = dense["vision_config"] | {"model_type": "qwen3_5_moe", "out_hidden_size": 2048}
    # The drafter's widths and window are estimates, which give its file's size of 0.77 GB.
    drafter = QWEN_CONFIGS[QWEN_DRAFTER] | {
        "architectures": ["DFlashDraftModel"],
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "num_target_layers": 40,
        "dflash_config": {
            "block_size": 16,
            "mask_token_id": 248077,
            "target_layer_ids": [1, 6, 11, 16, 22, 27, 32, 37],
        },
    }
    return {
        QWEN_35B: dense | {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": vision},
        QWEN_35B_DRAFTER: drafter,
    }


def expert_configs(gemma_31b: Json) -> dict[str, Json]:
    return _gemma_configs(gemma_31b) | _qwen_configs()
