"""Small random models that read images, with heads of the real size, and their logits according to transformers."""

import io
from dataclasses import replace

import numpy as np
import PIL.Image
import torch
import transformers
from ampflash.images.pixels import read_image
from qwen3_5_models import qwen3_5_settings, randomised_qwen3_5
from random_models import gemma, gemma_config, random_prompt, randomised, save, small_gemma, with_weights_in

BEGIN, IMAGE, END = 997, 998, 999
BUDGET = 70
TEXT_ONLY = {"allowed_tokens": tuple(range(BEGIN)), "top_logprobs": 20}
_GEMMA_TOKENS = {"boi_token_id": BEGIN, "image_token_id": IMAGE, "eoi_token_id": END}


def seeing_gemma(*, small=False, tower=None, **changes):
    """A random Gemma-4 with a vision encoder. `small` makes it like E2B: causal image attention, clamped matmuls."""
    large = {"sliding_window": 96, "use_bidirectional_attention": "vision"}
    text = (small_gemma(**changes) if small else gemma(**large | changes)).config
    sizes = {"hidden_size": 144, "intermediate_size": 264, "head_dim": 72} | (tower or {})
    vision = transformers.Gemma4VisionConfig(
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        position_embedding_size=256,
        standardize=not small,
        use_clipped_linears=small,
        **sizes,
    )
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, **_GEMMA_TOKENS)
    model = _randomised_gemma(transformers.Gemma4ForConditionalGeneration, config)
    with torch.no_grad():
        model.model.vision_tower.patch_embedder.position_embedding_table.mul_(8)  # so that a wrong position shows
        for name, bound in model.model.vision_tower.named_buffers():
            if name.endswith(("_min", "_max", "std_bias")):
                bound.copy_(bound * 8 if "std" in name else bound if name.endswith("_max") else -bound)
    return model


def gemma_12b_config(**changes):
    """A text config with the 12B's global layers, in which 16 query heads share one KV head."""
    settings = gemma_config(**{"num_attention_heads": 16, "sliding_window": 96} | changes).to_dict()
    # The released config has no keys for per-layer inputs, which Gemma's other models have by default.
    kept = {key: value for key, value in settings.items() if "per_layer_input" not in key and key != "model_type"}
    return transformers.Gemma4UnifiedTextConfig(**kept | {"use_bidirectional_attention": "vision"})


def seeing_gemma_12b(*, tower=None, **changes):
    sizes = {"mm_embed_dim": 136, "output_proj_dims": 136, "mm_posemb_size": 75} | (tower or {})
    config = transformers.Gemma4UnifiedConfig(
        text_config=gemma_12b_config(**changes),
        vision_config=sizes,
        audio_config={"audio_embed_dim": 8},
        **_GEMMA_TOKENS,
    )
    return _randomised_gemma(transformers.Gemma4UnifiedForConditionalGeneration, config)


def _randomised_gemma(kind, config):
    config.vision_soft_tokens_per_image = BUDGET
    model = randomised(kind(config))
    embedding = model.model.language_model.embed_tokens
    embedding.embed_scale = embedding.embed_scale.bfloat16().float()
    return model


def seeing_qwen(*, tower=None, **changes):
    text = qwen3_5_settings(**changes)
    sizes = {"hidden_size": 144, "intermediate_size": 264, "num_position_embeddings": 49} | (tower or {})
    config = transformers.Qwen3_5Config(
        text_config=text,
        vision_config={"depth": 2, "num_heads": 2, "out_hidden_size": text["hidden_size"]} | sizes,
        vision_start_token_id=BEGIN,
        image_token_id=IMAGE,
        vision_end_token_id=END,
    )
    model = randomised_qwen3_5(transformers.Qwen3_5ForConditionalGeneration(config))
    visual = model.model.visual
    with torch.no_grad():
        # Keep the terms of each sum about equally large, so that a fault in any of them shows.
        visual.patch_embed.proj.weight.div_(16)
        visual.pos_embed.weight.mul_(8)
        for name, bias in visual.named_parameters():
            if name.endswith("bias"):
                bias.sub_(1).mul_(4 if "qkv" in name else 1)
    return model


def qwen_processor(**changes):
    """Its channels are normalised differently, so that mixing them up shows."""
    settings = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4], "patch_size": 16}
    size = {"shortest_edge": 4 * 32**2, "longest_edge": 200 * 32**2}
    return transformers.Qwen2VLImageProcessorPil(**settings | {"size": size} | changes)


def save_seeing(model, folder):
    if model.config.model_type == "qwen3_5":
        qwen_processor(patch_size=model.config.vision_config.patch_size).save_pretrained(folder)
    return save(model, folder)


def picture(width, height, seed=0):
    """A random image of smooth blotches, so that neighbouring patches differ and resizing matters."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 9, width // 9, 3), dtype=np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height))


def prompt_with(spec, *parts):
    """Builds a prompt and its images. Each part is a picture, or a number of random text tokens."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, int):
            tokens += random_prompt(part, BEGIN, seed=len(tokens))
            continue
        part.save(file := io.BytesIO(), "PNG")
        images.append(replace(read_image(file.getvalue(), spec.vision), first=len(tokens) + 1))
        tokens += [BEGIN, *[IMAGE] * images[-1].tokens, END]
    return tokens, tuple(images)


def reference_inputs(model, tokens, pictures, **limits):
    """The arguments for the model's forward pass over `tokens`, as transformers' processor and `generate` make them."""
    ids = torch.tensor([tokens])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).long()}
    config = model.config
    side = config.vision_config.patch_size
    if config.model_type == "qwen3_5":
        inputs |= qwen_processor(patch_size=side, **limits)(pictures, return_tensors="pt")
        return {name: tensor.to(model.device) for name, tensor in inputs.items()}
    patches = {"patch_size": side}
    if config.model_type == "gemma4_unified":
        # The 12B's own processor needs torchvision. It makes the same patches as this one does without pooling.
        patches = {"patch_size": 3 * side, "pooling_kernel_size": 1}
        # On its own, this model's `forward` would make images bidirectional in the global layers too.
        inputs["attention_mask"] = model.create_masks_for_generate(
            config, torch.empty(1, len(tokens), 0, dtype=model.dtype), None, None, None, inputs["mm_token_type_ids"]
        )
    made = transformers.Gemma4ImageProcessorPil(max_soft_tokens=BUDGET, **patches)(pictures, return_tensors="pt")
    return inputs | {name: made[name] for name in ("pixel_values", "image_position_ids")}


@torch.no_grad()
def assert_sees_as_well_as_bf16(model, prompt, pictures, reply, **limits):
    """Checks that the engine's error against fp32 is at most twice that of transformers running in bf16."""

    def logprobs(reference):
        inputs = reference_inputs(reference, prompt + reply.ids[:-1], pictures, **limits)
        logits = reference(**inputs, logits_to_keep=len(reply.ids)).logits[0]
        ids = torch.tensor([[token for token, _ in each.top] for each in reply.tokens])
        return logits.float().log_softmax(-1).cpu().gather(1, ids)

    found = torch.tensor([[logprob for _, logprob in token.top] for token in reply.tokens])
    exact, rough = logprobs(model), logprobs(with_weights_in(model, torch.bfloat16))
    assert (found - exact).abs().max() <= 2 * (rough - exact).abs().max() < 0.25
