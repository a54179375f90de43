"""A small random Gemma-4 with a vision tower, whose heads have the real size."""

import torch
import transformers
from random_models import gemma, randomised, small_gemma

BEGIN, IMAGE, END = 997, 998, 999
BUDGET = 70


def seeing_gemma(*, small=False, **changes):
    """A random Gemma-4 with a vision encoder. `small` makes it like E2B: causal image attention, clamped matmuls."""
    large = {"sliding_window": 96, "use_bidirectional_attention": "vision"}
    text = (small_gemma(**changes) if small else gemma(**large | changes)).config
    vision = transformers.Gemma4VisionConfig(
        hidden_size=144,
        intermediate_size=264,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=72,
        position_embedding_size=256,
        standardize=not small,
        use_clipped_linears=small,
    )
    tokens = {"boi_token_id": BEGIN, "image_token_id": IMAGE, "eoi_token_id": END}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, **tokens)
    config.vision_soft_tokens_per_image = BUDGET
    model = randomised(transformers.Gemma4ForConditionalGeneration(config))
    with torch.no_grad():
        model.model.vision_tower.patch_embedder.position_embedding_table.mul_(8)  # so that a wrong position shows
        for name, bound in model.model.vision_tower.named_buffers():
            if name.endswith(("_min", "_max", "std_bias")):
                bound.copy_(bound * 8 if "std" in name else bound if name.endswith("_max") else -bound)
    embedding = model.model.language_model.embed_tokens
    embedding.embed_scale = embedding.embed_scale.bfloat16().float()
    return model
