"""Describes Gemma-4's vision tower, from the config and then from the weights."""

import logging
import math
import re
from dataclasses import replace
from typing import Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat

from ampflash.checkpoints.decoder import Count, Size
from ampflash.checkpoints.safetensors import ITEM_BYTES
from ampflash.checkpoints.source import ModelSource
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.schema import Json, Schema, parse
from ampflash.specs import Checkpoint, StoredTensor, TargetSpec
from ampflash.specs.vision import VisionSpec

logger = logging.getLogger(__name__)

_MOST_IMAGES = 64
_LONG_NAME = re.compile(r"(?:model\.)?(?:vision_tower\.(?:encoder\.|patch_embedder\.)?|embed_vision\.)(.+)")
_POSITIONS = "position_embedding_table"
_FLOATS = ("BF16", "F16", "F32")
_Budget = Literal[70, 140, 280, 560, 1120]


class _Rope(Schema):
    rope_theta: PositiveFloat = 100.0


class _Tower(Schema):
    """The config's `vision_config`. Missing keys default as in transformers."""

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: int = Field(default=16, ge=1, le=256)
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: _Rope = _Rope()
    patch_size: int = Field(default=16, ge=1, le=64)
    pooling_kernel_size: int = Field(default=3, ge=1, le=4)
    use_clipped_linears: bool = False
    standardize: bool = False


class _Text(Schema):
    use_bidirectional_attention: str | None = None
    pad_token_id: NonNegativeInt = 0


class _Wrapper(Schema):
    vision_config: _Tower | None = None
    text_config: _Text = _Text()
    vision_soft_tokens_per_image: _Budget = 280
    image_token_id: NonNegativeInt = 258880
    boi_token_id: NonNegativeInt = 255999
    eoi_token_id: NonNegativeInt = 258882


class _Limit(Schema):
    count: NonNegativeInt = _MOST_IMAGES


class _Limits(Schema):
    image: NonNegativeInt | _Limit = _MOST_IMAGES


class _Processing(Schema):
    model_config = ConfigDict(extra="allow")

    max_soft_tokens: _Budget | None = None


def read_vision(source: ModelSource, config: Json, target: TargetSpec, options: EngineOptions) -> VisionSpec | None:
    """The vision spec, without weights (`with_vision_weights` adds them). None if only text is to be served."""
    limit = parse(_Limits, dict(options.limit_mm_per_prompt), "--limit-mm-per-prompt").image
    max_images = limit if isinstance(limit, int) else limit.count
    processing = parse(_Processing, dict(options.mm_processor_kwargs), "--mm-processor-kwargs")
    if processing.model_extra:
        logger.info("These keys of --mm-processor-kwargs have no effect here: %s.", ", ".join(processing.model_extra))
    multimodal = config["model_type"] == "gemma4"
    if options.language_model_only or max_images == 0 or not multimodal:
        return None
    wrapper = parse(_Wrapper, config, source.config_origin)
    if (tower := wrapper.vision_config) is None:
        return None
    if (
        tower.num_key_value_heads != tower.num_attention_heads
        or tower.hidden_activation != "gelu_pytorch_tanh"
        or max(wrapper.image_token_id, wrapper.boi_token_id, wrapper.eoi_token_id) >= target.vocab_size
    ):
        logger.info("%s has a kind of vision tower that is not implemented; only text is served.", source.name)
        return None
    return VisionSpec(
        checkpoint=replace(target.checkpoint, quantization=None),
        layers=tower.num_hidden_layers,
        hidden_size=tower.hidden_size,
        intermediate_size=tower.intermediate_size,
        heads=tower.num_attention_heads,
        head_dim=tower.head_dim,
        norm_epsilon=tower.rms_norm_eps,
        rope_theta=tower.rope_parameters.rope_theta,
        patch_side=tower.patch_size,
        pool_side=tower.pooling_kernel_size,
        max_tokens=processing.max_soft_tokens or _stored_budget(source) or wrapper.vision_soft_tokens_per_image,
        standardize=tower.standardize,
        clipped=tower.use_clipped_linears,
        pad_token=wrapper.text_config.pad_token_id,
        bidirectional=wrapper.text_config.use_bidirectional_attention == "vision",
        image_token=wrapper.image_token_id,
        begin_token=wrapper.boi_token_id,
        end_token=wrapper.eoi_token_id,
        max_images=max_images,
    )


def _stored_budget(source: ModelSource) -> int | None:
    return parse(_Processing, *source.image_processor_config()).max_soft_tokens


def with_vision_weights(vision: VisionSpec, stored: Checkpoint) -> VisionSpec | None:
    """Adds the tower's tensors under the engine's names. Returns None if they are missing or quantized."""
    tensors = {
        match[1].replace(".linear.", "."): tensor
        for tensor in stored.tensors or ()
        if (match := _LONG_NAME.fullmatch(tensor.name))
    }
    whole = {_POSITIONS, "layers.0.mlp.up_proj.weight", "embedding_projection.weight"} <= tensors.keys()
    if not whole or any(tensor.dtype not in _FLOATS for tensor in tensors.values()):
        logger.info("%s has no vision tower in floating point; only text is served.", stored.source)
        return None
    positions = _split_positions(tensors.pop(_POSITIONS), vision)
    renamed = (replace(tensor, name=name, shape=tensor.shape or (1,)) for name, tensor in tensors.items())
    return replace(vision, checkpoint=replace(vision.checkpoint, tensors=(*renamed, *positions)))


def _split_positions(table: StoredTensor, vision: VisionSpec) -> list[StoredTensor]:
    """Splits the position embeddings, of shape [2][position][hidden], into a table for x and a table for y.

    Each keeps only the positions that an image of `vision.max_tokens` tokens can use.
    """
    shape = (math.ceil(vision.max_tokens * vision.pool_side / 8) * 8, vision.hidden_size)
    if len(table.shape) != 3 or (table.shape[0], table.shape[2]) != (2, shape[1]) or table.shape[1] < shape[0]:
        raise StartupError(
            f"{vision.checkpoint.source}: {table.name} has the shape {list(table.shape)}, but images of "
            f"{vision.max_tokens} tokens need at least {[2, *shape]}. Pass --language-model-only to serve text."
        )
    axis_bytes = table.shape[1] * table.shape[2] * ITEM_BYTES[table.dtype]
    return [
        replace(table, name=f"{name}.weight", shape=shape, offset=table.offset + axis * axis_bytes)
        for axis, name in enumerate(("columns", "rows"))
    ]
