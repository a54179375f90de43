"""The safetensors originals of the drafters in tests/gguf. Their weights depend only on their names."""

import json
import zlib

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

VOCABULARY, HIDDEN = 320, 64
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
# Stated as Google's configs do, and not in `per_layer_config`, which older converters do not read.
GEMMA = SIZES | {
    "num_key_value_heads": 2,
    "global_head_dim": 128,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 24,
    "hidden_size_per_layer_input": 0,
}
QWEN3_5 = SIZES | {
    "layer_types": [LINEAR, FULL],
    "full_attention_interval": 2,
    "num_hidden_layers": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}


def _values(name, shape):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    values = random.normal(0, shape[1] ** -0.5, shape) if len(shape) == 2 else random.uniform(0.5, 1.5, shape)
    return torch.tensor(values).bfloat16()


def _shapes(model, prefix=""):
    return {prefix + name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _save(folder, config, shapes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: _values(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def _dflash(folder, architecture, settings, drafting, shapes):
    layers = {"layer_types": [SLIDING, FULL], "use_sliding_window": True, "sliding_window": 12, "num_hidden_layers": 2}
    config = transformers.Qwen3Config(**SIZES, **layers, architectures=[architecture], rope_theta=1000.0)
    shapes |= _shapes(transformers.Qwen3Model(config)) | {"fc.weight": (HIDDEN, 2 * HIDDEN)}
    del shapes["embed_tokens.weight"]
    drafting |= {"target_layer_ids": [0, 1], "mask_token_id": 4}
    settings |= {"block_size": 8, "dflash_config": drafting}
    return _save(folder, config.to_dict() | settings, shapes | {"hidden_norm.weight": (HIDDEN,)})


def dflash(folder):
    return _dflash(folder, "DFlashDraftModel", {"final_logit_softcapping": 3.0}, {}, {})


def dflash2(folder):
    shapes = {f"candidate_selector.{side}_codebook": (VOCABULARY, 32) for side in ("predecessor", "successor")}
    shapes["candidate_selector.hidden_projection.weight"] = (32, HIDDEN)
    for name in (f"layers.{layer}.{branch}_conv" for layer in range(2) for branch in ("attention", "mlp")):
        shapes |= {f"{name}.base_kernel": (2, 2, HIDDEN), f"{name}.kernel_projection.weight": (32, HIDDEN)}
    drafting = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 32, "selector_top_k": 8}
    drafting |= {"input_embedding_scale": 2.0, "output_multiplier": 0.5}
    return _dflash(folder, "DFlash2DraftModel", {"is_causal": False}, drafting, shapes)


def assistant(folder):
    text = GEMMA | {"hidden_size": 32, "layer_types": [SLIDING, FULL], "num_hidden_layers": 2}
    config = transformers.Gemma4AssistantConfig(
        text_config=transformers.Gemma4TextConfig(**text, vocab_size_per_layer_input=0),
        backbone_hidden_size=HIDDEN,
        architectures=["Gemma4AssistantForCausalLM"],
    )
    shapes = _shapes(transformers.Gemma4AssistantForCausalLM(config))
    del shapes["lm_head.weight"]
    return _save(folder, config.to_dict(), shapes)


def mtp_weights():
    """Qwen3.5's MTP layer, which transformers does not implement. Its decoder layer is like the target's last."""
    last = transformers.Qwen3_5TextModel(transformers.Qwen3_5TextConfig(**QWEN3_5)).layers[-1]
    shapes = _shapes(last, "mtp.layers.0.") | {"mtp.fc.weight": (HIDDEN, 2 * HIDDEN)}
    shapes |= {f"mtp.{name}.weight": (HIDDEN,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return {name: _values(name, shape) for name, shape in shapes.items()}


def mtp(folder):
    config = transformers.Qwen3_5TextConfig(**QWEN3_5, mtp_num_hidden_layers=1, architectures=["Qwen3_5ForCausalLM"])
    return _save(folder, config.to_dict(), {name: tuple(tensor.shape) for name, tensor in mtp_weights().items()})
