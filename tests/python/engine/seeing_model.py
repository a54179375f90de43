"""A small random Gemma-4 with a vision tower, whose heads have the real size."""

import torch
import transformers
from random_models import gemma, randomised

BEGIN, IMAGE, END = 997, 998, 999
BUDGET = 70


def seeing_gemma(**changes):
    text = gemma(**{"sliding_window": 96, "use_bidirectional_attention": "vision"} | changes).config
    vision = transformers.Gemma4VisionConfig(
        hidden_size=144,
        intermediate_size=264,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=72,
        position_embedding_size=256,
        standardize=True,
    )
    tokens = {"boi_token_id": BEGIN, "image_token_id": IMAGE, "eoi_token_id": END}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, **tokens)
    config.vision_soft_tokens_per_image = BUDGET
    model = randomised(transformers.Gemma4ForConditionalGeneration(config))
    with torch.no_grad():
        model.model.vision_tower.patch_embedder.position_embedding_table.mul_(8)  # so that places matter
        model.model.vision_tower.std_bias.mul_(8)
    embedding = model.model.language_model.embed_tokens
    embedding.embed_scale = embedding.embed_scale.bfloat16().float()
    return model
