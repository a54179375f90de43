"""Translates GGUF files of DFlash and DFlash2 drafters into z-lab's format."""

import math

from pydantic import Field

from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.decoder import DecoderSettings, Translation, layer_types
from ampflash.checkpoints.gguf.llama import LLAMA_LAYER
from ampflash.checkpoints.gguf.tensor_names import HEAD_NORMS, decoder_names, renamed, with_separate_qkv
from ampflash.checkpoints.gguf.tokenizer import Vocabulary
from ampflash.schema import Many

_CONVOLUTIONS = {
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
}
_NAMES = decoder_names("", LLAMA_LAYER | HEAD_NORMS | _CONVOLUTIONS) | {
    "fc": "fc",
    "enc.output_norm": "hidden_norm",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
    "selector_hidden": "candidate_selector.hidden_projection",
}
_SAME_IN_BOTH = {
    "block_size",
    "final_logit_softcapping",
    "conv_kernel_size",
    "conv_group_size",
    "selector_rank",
    "selector_top_k",
}


class _Settings(DecoderSettings):
    block_size: int
    # Each is 1 more than z-lab's layer id, because GGUF counts the embedding as layer 0.
    target_layers: Many[int] = Field(max_length=2**10)
    sliding_window: int | None = Field(default=None, alias="attention.sliding_window")
    sliding: Many[bool] = Field(default=[], alias="attention.sliding_window_pattern", max_length=2**10)
    hidden_act: str | None = Field(default=None, alias="hidden_activation")
    embedding_scale: float | None = None
    logit_scale: float | None = None
    final_logit_softcapping: float | None = None
    conv_kernel_size: int | None = None
    conv_group_size: int | None = None
    selector_rank: int | None = None
    selector_top_k: int | None = None


def translate_dflash(contents: Contents) -> Translation:
    settings, vocabulary = contents.settings(_Settings), contents.settings(Vocabulary, "tokenizer.ggml")
    # If a drafter for Gemma has no embedding scale in its config, llama.cpp's converter guesses sqrt(hidden size).
    # Ignore that value, so that start-up measures which scale drafts better.
    guessed = math.isclose(settings.embedding_scale or 0, math.sqrt(settings.embedding_length), rel_tol=1e-6)
    drafting = settings.model_dump(include=_SAME_IN_BOTH, exclude_none=True) | {
        "target_layer_ids": [layer - 1 for layer in settings.target_layers],
        "mask_token_id": vocabulary.mask_token_id,
        "causal": settings.causal,
        "input_embedding_scale": None if guessed else settings.embedding_scale,
        "output_multiplier": settings.logit_scale,
    }
    config = settings.config(contents, len(vocabulary.tokens)) | {
        "model_type": "qwen3",
        "hidden_act": settings.hidden_act,
        "sliding_window": settings.sliding_window,
        "layer_types": layer_types(settings.sliding) or None,
        "dflash_config": drafting,
    }
    return Translation(config, tuple(renamed(contents, with_separate_qkv(contents), _NAMES)))
