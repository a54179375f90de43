"""Translates a vision tower from GGUF to transformers' config and tensor names.

The tower is in llama.cpp's mmproj file, or inside one of Ollama's model files.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from pydantic import Field

from ampflash.checkpoints.decoder import Count
from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.decoder import Translation
from ampflash.checkpoints.gguf.tensor_names import HEAD_NORMS, LAYER
from ampflash.schema import Json, Many, Schema
from ampflash.specs import StoredTensor

# Matches the names of the vision tower's tensors. It excludes the audio tower's (`a.*` and `mm.a.*`), and Ollama's
# `v.clamp_data`, which only repeats values from other tensors.
_OF_THE_TOWER = re.compile(r"(?!mm\.a\.|v\.clamp_data)(v|mm)\..+")
_BLOCK = re.compile(r"v\.blk\.([0-9]{1,4})\.(.+)")


class _Settings(Schema):
    block_count: int = 0
    heads: int = Field(default=0, alias="attention.head_count")
    norm_epsilon: float | None = Field(default=None, alias="attention.layer_norm_epsilon")
    patch_size: Count
    pooling_size: int | None = Field(default=None, alias="projector.scale_factor")
    spatial_merge_size: int | None = None
    image_mean: Many[float] | None = None
    image_std: Many[float] | None = None


@dataclass(frozen=True, kw_only=True)
class _Kind:
    """One kind of vision tower.

    `names` and `block_names` map GGUF's names to transformers'. An entry for a module covers all of its tensors.
    """

    text_types: tuple[str, ...]  # the `model_type` of the text models that this tower goes with
    names: Mapping[str, str]
    block_prefix: str = ""
    block_names: Mapping[str, str]
    # The possible GGUF names of the tower's last matrix, whose output width must be the text model's hidden size.
    outputs: tuple[str, ...]
    tokens: Mapping[str, str]  # maps a config key, such as "image_token_id", to the token whose id it gets
    config: Callable[[Contents, _Settings], Json]

    def rename(self, name: str) -> str | None:
        names, prefix = self.names, ""
        if block := _BLOCK.fullmatch(name):
            names, prefix, name = self.block_names, f"{self.block_prefix}.{block[1]}.", block[2]
        module, _, suffix = name.rpartition(".")
        if name in names:
            return prefix + names[name]
        return f"{prefix}{names[module]}.{suffix}" if module in names else None


def translate_projector(contents: Contents, config: Json, tokens: list[str]) -> Translation | None:
    """The tower's part of the config, and its tensors. None if `contents` has no tower that fits the text model.

    `config` is the text model's config, and `tokens` is its vocabulary, indexed by token id.
    """
    is_inside_model = contents.architecture != "clip"
    tensors = [tensor for name, tensor in contents.tensors.items() if _OF_THE_TOWER.fullmatch(name)]
    if any(_OF_THE_TOWER.fullmatch(name) for name in contents.unsupported):
        return None
    for kind in _KINDS:
        names = [kind.rename(tensor.name) for tensor in tensors]
        widths = [contents.shape(name)[0] for name in kind.outputs if name in contents.tensors]
        if (
            config["model_type"] not in kind.text_types
            or None in names
            or widths != [config["text_config"]["hidden_size"]]
            or not all(token in tokens for token in kind.tokens.values())
        ):
            continue
        settings = contents.settings(_Settings, f"{contents.architecture if is_inside_model else 'clip'}.vision")
        ids = {key: tokens.index(token) for key, token in kind.tokens.items()}
        renamed = (_unfolded(replace(tensor, name=name or "")) for tensor, name in zip(tensors, names, strict=True))
        return Translation(kind.config(contents, settings) | ids, tuple(renamed))
    return None


def _unfolded(tensor: StoredTensor) -> StoredTensor:
    """Restores the five dimensions of Qwen's patch convolution, [outputs][3 colours][frames][y][x].

    GGUF allows only four dimensions, so Ollama merges the first two.
    """
    if tensor.name.endswith("patch_embed.proj.weight") and len(tensor.shape) == 4 and tensor.shape[1] != 3:
        return replace(tensor, shape=(tensor.shape[0] // 3, 3, *tensor.shape[1:]))
    return tensor


def _first_shape(contents: Contents, *names: str) -> tuple[int, ...]:
    return contents.shape(next((name for name in names if name in contents.tensors), names[0]))


def _gemma_config(contents: Contents, settings: _Settings) -> Json:
    up = contents.shape("v.blk.0.ffn_up.weight")
    tower = {
        "hidden_size": up[-1],
        "intermediate_size": up[0],
        "num_hidden_layers": settings.block_count,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.heads,
        "head_dim": contents.shape("v.blk.0.attn_q_norm.weight")[0],
        "rms_norm_eps": settings.norm_epsilon,
        "patch_size": settings.patch_size,
        "pooling_kernel_size": settings.pooling_size,
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in contents.tensors,
        "standardize": "v.std_scale" in contents.tensors,
        "channels_first": True,
    }
    return {"vision_config": tower}


def _gemma_12b_config(contents: Contents, settings: _Settings) -> Json:
    dense, positions = contents.shape("v.patch_embd.weight"), contents.shape("v.position_embd.weight")
    embedder = {
        "mm_embed_dim": dense[0],
        "mm_posemb_size": math.prod(positions[:-1]) // 2,
        "rms_norm_eps": settings.norm_epsilon,
        "patch_size": math.isqrt(dense[-1] // 3),
        "pooling_kernel_size": 1,
        "channels_first": True,
    }
    return {"model_type": "gemma4_unified", "vision_config": embedder}


def _qwen_config(contents: Contents, settings: _Settings) -> Json:
    up = _first_shape(contents, "v.blk.0.ffn_up.weight", "v.blk.0.mlp.linear_fc1.weight")
    tower = {
        "depth": settings.block_count,
        "hidden_size": up[-1],
        "intermediate_size": up[0],
        "num_heads": settings.heads,
        "patch_size": settings.patch_size,
        "spatial_merge_size": settings.spatial_merge_size,
        "num_position_embeddings": _first_shape(contents, "v.position_embd.weight", "v.pos_embed.weight")[0],
    }
    colours = {"image_mean": settings.image_mean or None, "image_std": settings.image_std or None}
    return {"vision_config": tower, "image_processor": colours}


_GEMMA_TOKENS = {"boi_token_id": "<|image>", "image_token_id": "<|image|>", "eoi_token_id": "<image|>"}
_GEMMA_OUTPUT = {"mm.input_projection": "embed_vision.embedding_projection"}
_GEMMA = _Kind(
    text_types=("gemma4",),
    names={
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        **_GEMMA_OUTPUT,
    },
    block_prefix="vision_tower.encoder.layers",
    block_names={
        **LAYER,
        **HEAD_NORMS,
        "attn_out": "self_attn.o_proj",
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    },
    outputs=("mm.input_projection.weight",),
    tokens=_GEMMA_TOKENS,
    config=_gemma_config,
)
_GEMMA_12B = _Kind(
    text_types=("gemma4", "gemma4_unified"),
    names={
        "v.patch_norm.1": "vision_embedder.patch_ln1",
        "v.patch_embd": "vision_embedder.patch_dense",
        "v.patch_norm.2": "vision_embedder.patch_ln2",
        "v.position_embd.weight": "vision_embedder.pos_embedding",
        "v.patch_norm.3": "vision_embedder.pos_norm",
        **_GEMMA_OUTPUT,
    },
    block_names={},
    outputs=("mm.input_projection.weight",),
    tokens=_GEMMA_TOKENS,
    config=_gemma_12b_config,
)
_QWEN = _Kind(
    text_types=("qwen3_5", "qwen3_5_moe"),
    names={
        "v.patch_embd": "visual.patch_embed.proj",
        "v.patch_embd.weight.1": "visual.patch_embed.proj.1.weight",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
        # Ollama's files
        "v.patch_embed": "visual.patch_embed.proj",
        **{f"v.{name}": f"visual.{name}" for name in ("pos_embed", "merger.norm")},
        **{f"v.merger.linear_fc{number}": f"visual.merger.linear_fc{number}" for number in (1, 2)},
    },
    block_prefix="visual.blocks",
    block_names={
        "ln1": "norm1",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ln2": "norm2",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
        # Ollama's files
        **{f"attn_{part}": f"attn.{part}" for part in "qkv"},
        **{name: name for name in ("norm1", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")},
    },
    outputs=("mm.2.weight", "v.merger.linear_fc2.weight"),
    tokens={"image_token_id": "<|image_pad|>"},
    config=_qwen_config,
)
# A file is read as the first of these kinds that fits the text model and can rename all of the tower's tensors.
_KINDS = (_GEMMA, _GEMMA_12B, _QWEN)
