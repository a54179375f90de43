"""Translates GGUF files of Llama and Qwen3 into transformers' configs and tensor names."""

from dataclasses import replace

from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.decoder import DecoderSettings, Translation
from ampflash.checkpoints.gguf.tensor_names import (
    HEAD_NORMS,
    LAYER,
    decoder_names,
    in_layer,
    renamed,
    with_separate_qkv,
)
from ampflash.schema import Json

LLAMA_LAYER = LAYER | {"ffn_norm": "post_attention_layernorm"}


def translate_qwen3(contents: Contents) -> Translation:
    config = contents.settings(DecoderSettings).target_config(contents) | {"model_type": "qwen3"}
    names = decoder_names("model.", LLAMA_LAYER | HEAD_NORMS)
    return Translation(config, tuple(renamed(contents, with_separate_qkv(contents), names)))


def translate_llama(contents: Contents) -> Translation:
    settings = contents.settings(DecoderSettings)
    config: Json = settings.target_config(contents) | {"model_type": "llama"}
    config["rope_parameters"]["divisors"] = contents.rope_divisors(settings.head_dim)
    heads = {"attn_q.weight": settings.heads, "attn_k.weight": config["num_key_value_heads"]}
    orders = {name: _unpermuted(count, settings.head_dim) for name, count in heads.items()}
    tensors = {
        name: replace(tensor, row_order=orders.get(in_layer(name)[1], ()))
        for name, tensor in with_separate_qkv(contents).items()
    }
    return Translation(config, tuple(renamed(contents, tensors, decoder_names("model.", LLAMA_LAYER))))


def _unpermuted(heads: int, head_dim: int) -> tuple[int, ...]:
    """For each row of q_proj or k_proj in transformers' order, its index in the file.

    transformers' RoPE rotates dimensions (j, j + head_dim / 2) together. For Llama, llama.cpp's rotates (2j, 2j + 1),
    so llama.cpp's converter interleaves the two halves of each head.
    """
    within = [*range(0, head_dim, 2), *range(1, head_dim, 2)]
    return tuple(head * head_dim + row for head in range(heads) for row in within)
