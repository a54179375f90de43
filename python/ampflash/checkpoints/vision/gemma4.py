"""Gemma-4's vision tower, and the 12B's patch embedder. Missing keys of their configs default as in transformers."""

import re
from dataclasses import replace
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from ampflash.checkpoints.decoder import Count, Size
from ampflash.checkpoints.gguf.tensor_types import BY_NAME
from ampflash.checkpoints.vision.reading import ProcessorSettings, Tensors, TowerKind, VisionInputs
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema
from ampflash.specs import StoredTensor
from ampflash.specs.vision import GemmaTowerSpec, PatchEmbedderSpec, VisionSpec

_Budget = Literal[70, 140, 280, 560, 1120]


class _Processing(ProcessorSettings):
    max_soft_tokens: _Budget | None = None


class _Rope(Schema):
    rope_theta: PositiveFloat = 100.0


class _Patches(Schema):
    patch_size: int = Field(default=16, ge=1, le=64)
    pooling_kernel_size: int = Field(default=3, ge=1, le=4)
    rms_norm_eps: PositiveFloat = 1e-6
    # Our own key, set for GGUF files: their converter reorders the patch weights to [channel][y][x].
    channels_first: bool = False


class _Tower(_Patches):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: int = Field(default=16, ge=1, le=256)
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rope_parameters: _Rope = _Rope()
    use_clipped_linears: bool = False
    standardize: bool = False


class _Embedder(_Patches):
    mm_embed_dim: Size = 3840
    mm_posemb_size: int = Field(default=1120, ge=1, le=2**16)


class _Text(Schema):
    pad_token_id: NonNegativeInt = 0


class _Model(Schema):
    text_config: _Text = _Text()
    vision_soft_tokens_per_image: _Budget = 280
    image_token_id: NonNegativeInt = 258880
    boi_token_id: NonNegativeInt = 255999
    eoi_token_id: NonNegativeInt = 258882


class _ModelWithTower(_Model):
    vision_config: _Tower


class _ModelWithEmbedder(_Model):
    vision_config: _Embedder


def _read_tower(inputs: VisionInputs) -> VisionSpec | None:
    model = inputs.parsed_config(_ModelWithTower)
    config = model.vision_config
    if config.num_key_value_heads != config.num_attention_heads or config.hidden_activation != "gelu_pytorch_tanh":
        return None
    tower = GemmaTowerSpec(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        head_dim=config.head_dim,
        norm_epsilon=config.rms_norm_eps,
        rope_theta=config.rope_parameters.rope_theta,
        standardize=config.standardize,
        clipped=config.use_clipped_linears,
    )
    return _spec(inputs, model, tower)


def _read_embedder(inputs: VisionInputs) -> VisionSpec:
    model = inputs.parsed_config(_ModelWithEmbedder)
    config = model.vision_config
    embedder = PatchEmbedderSpec(
        hidden_size=config.mm_embed_dim, norm_epsilon=config.rms_norm_eps, positions=config.mm_posemb_size
    )
    vision = _spec(inputs, model, embedder)
    if vision.max_tokens > embedder.positions:
        raise StartupError(
            f"{inputs.source.name} has position embeddings for images of {embedder.positions} tokens, not "
            f"{vision.max_tokens}. Lower max_soft_tokens with --mm-processor-kwargs."
        )
    return vision


def _spec(
    inputs: VisionInputs, model: _ModelWithTower | _ModelWithEmbedder, tower: GemmaTowerSpec | PatchEmbedderSpec
) -> VisionSpec:
    budget = inputs.given_settings(_Processing).max_soft_tokens or inputs.stored_settings(_Processing).max_soft_tokens
    is_embedder = isinstance(tower, PatchEmbedderSpec)
    mean, deviation = (0.0, 1.0) if is_embedder else (0.5, 0.5)
    # Read the raw JSON, because a Schema would replace a null `use_bidirectional_attention` by the default.
    text: Json = inputs.config.get("text_config") or {}
    return VisionSpec(
        checkpoint=inputs.checkpoint,
        tower=tower,
        patch_side=model.vision_config.patch_size,
        pool_side=model.vision_config.pooling_kernel_size,
        max_tokens=budget or model.vision_soft_tokens_per_image,
        channels_first=model.vision_config.channels_first,
        mean=(mean, mean, mean),
        deviation=(deviation, deviation, deviation),
        bidirectional=text.get("use_bidirectional_attention", "vision" if is_embedder else None) == "vision",
        pad_token=model.text_config.pad_token_id,
        pixel_range=None,
        image_token=model.image_token_id,
        enclosing_tokens=(model.boi_token_id, model.eoi_token_id),
        max_images=inputs.max_images,
    )


def _split_positions(vision: VisionSpec, tensors: Tensors) -> VisionSpec:
    """Splits the position embeddings, of shape [2][position][hidden], into a table for x and a table for y.

    Each keeps only the positions that an image of `vision.max_tokens` tokens can use.
    """
    table = tensors.pop("position_embedding_table")
    shape = (vision.max_tokens * vision.pool_side, vision.tower.hidden_size)
    if len(table.shape) != 3 or (table.shape[0], table.shape[2]) != (2, shape[1]) or table.shape[1] < shape[0]:
        raise _bad_positions(vision, table, f"at least {[2, *shape]}")
    axis_bytes = BY_NAME[table.dtype].bytes_of(table.shape[1:])
    for axis, name in enumerate(("columns.weight", "rows.weight")):
        tensors[name] = replace(table, shape=shape, offset=table.offset + axis * axis_bytes)
    return vision


def _join_positions(vision: VisionSpec, tensors: Tensors) -> VisionSpec:
    """Views the position embeddings for x and y as one matrix, and records their order in `axes_first`.

    transformers stores them as [position][x or y][hidden], and GGUF files as [x or y][position][hidden].
    """
    embedder = vision.tower
    assert isinstance(embedder, PatchEmbedderSpec)
    table = tensors.pop("pos_embedding")
    positions, hidden = embedder.positions, embedder.hidden_size
    if table.shape not in ((positions, 2, hidden), (2, positions, hidden)):
        raise _bad_positions(vision, table, str([positions, 2, hidden]))
    tensors["pos_embedding.weight"] = replace(table, shape=(2 * positions, hidden))
    return replace(vision, tower=replace(embedder, axes_first=table.shape[0] != positions))


def _bad_positions(vision: VisionSpec, table: StoredTensor, needed: str) -> StartupError:
    return StartupError(
        f"{vision.checkpoint.source}: {table.name} has the shape {list(table.shape)}, but images of "
        f"{vision.max_tokens} tokens need {needed}. Pass --language-model-only to serve text."
    )


TOWER = TowerKind(
    spec=GemmaTowerSpec,
    read=_read_tower,
    long_name=re.compile(r"(?:model\.)?(?:vision_tower\.(?:encoder\.|patch_embedder\.)?|embed_vision\.)(.+)"),
    key_tensors=frozenset({"position_embedding_table", "layers.0.mlp.up_proj.weight", "embedding_projection.weight"}),
    adapt=_split_positions,
)
PATCH_EMBEDDER = TowerKind(
    spec=PatchEmbedderSpec,
    read=_read_embedder,
    long_name=re.compile(r"(?:model\.)?(?:vision_embedder\.|embed_vision\.(?:multimodal_embedder\.)?)(.+)"),
    key_tensors=frozenset({"pos_embedding", "patch_dense.weight", "embedding_projection.weight"}),
    adapt=_join_positions,
)
