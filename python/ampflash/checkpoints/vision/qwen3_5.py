"""The vision tower of Qwen3.5, 3.6 and 3.8. Missing keys default to the released models' values."""

import logging
import math
import re
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ampflash.checkpoints.decoder import Count, Size
from ampflash.checkpoints.vision.reading import ProcessorSettings, TowerKind, VisionInputs
from ampflash.errors import StartupError
from ampflash.schema import Schema
from ampflash.specs.vision import MOST_ASPECT_RATIO, Colour, QwenTowerSpec, VisionSpec

logger = logging.getLogger(__name__)

_MIN_PIXELS = 2**16
_MAX_PIXELS = 2**24
# The released models allow 2^24 pixels, which would need 1.3 GB of buffers and 64 times the attention work of this
# default. The default still fits a 1920 x 1080 screenshot at full size.
_DEFAULT_MAX_PIXELS = 2**21
_ROPE_AXES = 3

_Positive = Annotated[float, Field(ge=1e-3)]


class _Area(Schema):
    """Despite their names, these fields are an image's minimum and maximum area, in pixels."""

    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None


class _Limits(ProcessorSettings):
    size: _Area = _Area()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None

    @property
    def least(self) -> int | None:
        return self.min_pixels or self.size.shortest_edge

    @property
    def most(self) -> int | None:
        return self.max_pixels or self.size.longest_edge


class _Processor(_Limits):
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: tuple[_Positive, _Positive, _Positive] = (0.5, 0.5, 0.5)


class _Rope(Schema):
    rope_theta: PositiveFloat = 10_000.0
    mrope_section: list[int] = [11, 11, 10]  # how many of the decoder's RoPE frequencies follow time, height and width
    mrope_interleaved: bool = True


class _Tower(Schema):
    depth: int = Field(default=27, ge=1, le=256)
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Count = 16
    hidden_act: str = "gelu_pytorch_tanh"
    in_channels: int = 3
    patch_size: int = Field(default=16, ge=8, le=64)
    spatial_merge_size: int = Field(default=2, ge=1, le=4)
    temporal_patch_size: int = Field(default=2, ge=1, le=4)
    num_position_embeddings: int = Field(default=2304, ge=1, le=2**16)
    deepstack_visual_indexes: list[int] = []
    rope_parameters: _Rope = _Rope()


class _Text(Schema):
    rope_parameters: _Rope = _Rope()


class _Model(Schema):
    vision_config: _Tower
    text_config: _Text = _Text()
    image_token_id: NonNegativeInt = 248056


def _read(inputs: VisionInputs) -> VisionSpec | None:
    model = inputs.parsed_config(_Model)
    config = model.vision_config
    if (
        (config.hidden_act, config.in_channels) != ("gelu_pytorch_tanh", 3)
        or config.deepstack_visual_indexes
        or config.hidden_size % config.num_heads
        or not _axes_take_turns(model.text_config.rope_parameters)
    ):
        return None
    stored = inputs.stored_settings(_Processor)
    least, most = _pixel_range(stored, inputs.given_settings(_Limits))
    token_pixels = (config.patch_size * config.spatial_merge_size) ** 2
    return VisionSpec(
        checkpoint=inputs.checkpoint,
        tower=QwenTowerSpec(
            layers=config.depth,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_heads,
            head_dim=config.hidden_size // config.num_heads,
            norm_epsilon=1e-6,
            rope_theta=config.rope_parameters.rope_theta,
            frames=config.temporal_patch_size,
            table_side=math.isqrt(config.num_position_embeddings),
        ),
        patch_side=config.patch_size,
        pool_side=config.spatial_merge_size,
        max_tokens=most_tokens(least / token_pixels, most / token_pixels),
        channels_first=True,
        mean=stored.image_mean,
        deviation=stored.image_std,
        bidirectional=False,
        pad_token=model.image_token_id,
        pixel_range=(least, most),
        image_token=model.image_token_id,
        enclosing_tokens=None,
        max_images=inputs.max_images,
    )


def _axes_take_turns(rope: _Rope) -> bool:
    """Whether RoPE frequencies 0, 1, 2, ... cycle through time, height and width. The kernels know no other order."""
    turns = [len(range(axis, sum(rope.mrope_section), _ROPE_AXES)) for axis in range(_ROPE_AXES)]
    return rope.mrope_interleaved and rope.mrope_section == turns


def _pixel_range(stored: _Limits, given: _Limits) -> tuple[int, int]:
    least = given.least or stored.least or _MIN_PIXELS
    stored_most = stored.most or _MAX_PIXELS
    most = given.most or min(stored_most, max(least, _DEFAULT_MAX_PIXELS))
    if max(least, most) > _MAX_PIXELS:
        raise StartupError(f"--mm-processor-kwargs: min_pixels and max_pixels may be at most {_MAX_PIXELS}.")
    if not given.most and most < stored_most:
        logger.info("Images are shrunk to at most %d pixels; max_pixels in --mm-processor-kwargs changes that.", most)
    return least, most


def most_tokens(least: float, most: float) -> int:
    """The most tokens that a resized image can have. `least` and `most` are the limits on its area, in tokens.

    A thin image can exceed `most`, because its short side stays one token long. So can an image that is enlarged to
    reach `least`, because both of its sides are rounded up.
    """
    thin = math.sqrt(most * MOST_ASPECT_RATIO)
    enlarged = (math.sqrt(least * MOST_ASPECT_RATIO) + 1) * (math.sqrt(least / MOST_ASPECT_RATIO) + 1)
    return math.ceil(max(most, thin, enlarged))


TOWER = TowerKind(
    spec=QwenTowerSpec,
    read=_read,
    long_name=re.compile(r"(?:model\.)?(?:language_model\.)?visual\.(.+)"),
    key_tensors=frozenset({"pos_embed.weight", "blocks.0.attn.proj.weight", "merger.linear_fc2.weight"}),
)
