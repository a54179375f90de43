"""Small random Qwen3.5 models made by transformers, with the released models' head sizes."""

import math

import torch
import transformers
from random_models import randomised

LINEAR, FULL = "linear_attention", "full_attention"


def qwen3_5_settings(**changes):
    """The keys of a text config. Two ranks can share the heads. As in the 27B, a key head has three value heads."""
    settings = {
        "vocab_size": 1000,
        "hidden_size": 128,
        "intermediate_size": 256,
        "layer_types": [LINEAR, FULL, LINEAR, FULL],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "max_position_embeddings": 2048,
        # A small base makes every rotated dimension matter within a short prompt.
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
    } | changes
    return settings | {"num_hidden_layers": len(settings["layer_types"])}


def randomised_qwen3_5(model, seed=0):
    """Like `randomised`, for any model with Qwen3.5's layers. Heads remember from a few tokens to hundreds."""
    randomised(model, seed)
    with torch.no_grad():
        for name, module in model.named_modules():
            if type(module).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):
                module.weight.sub_(1)  # these multiply by 1 + w
            elif name.endswith("linear_attn"):
                heads = len(module.A_log)
                module.A_log.copy_(
                    torch.linspace(math.log(0.004), math.log(0.5), heads)[torch.randperm(heads)].bfloat16()
                )
                module.dt_bias.copy_(torch.randn(heads).bfloat16())
                module.conv1d.weight.mul_(0.5)
    return model


def qwen3_5(**changes):
    config = transformers.Qwen3_5TextConfig(**qwen3_5_settings(**changes))
    return randomised_qwen3_5(transformers.Qwen3_5ForCausalLM(config))
