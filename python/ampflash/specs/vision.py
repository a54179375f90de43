"""The vision towers, and the images that they are given."""

from dataclasses import dataclass, field

from ampflash.specs.marks import PYTHON_ONLY
from ampflash.specs.weights import Checkpoint

Colour = tuple[float, float, float]
# If VisionSpec.pixel_range is set, an image's longer side may be at most this many times its shorter one.
MOST_ASPECT_RATIO = 200


@dataclass(frozen=True, kw_only=True)
class VitShape:
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    head_dim: int
    norm_epsilon: float
    rope_theta: float


@dataclass(frozen=True, kw_only=True)
class GemmaTowerSpec(VitShape):
    """Gemma-4's tower. Tensors: input_proj, columns, rows, layers.N.*, std_bias, std_scale, embedding_projection."""

    standardize: bool
    clipped: bool  # each matmul of a layer clamps its input and output to bounds from the checkpoint


@dataclass(frozen=True, kw_only=True)
class QwenTowerSpec(VitShape):
    """Qwen3.5's tower. Its tensors have transformers' names, without the prefix `visual.`."""

    frames: int  # a patch spans this many frames of a video, so a still image is repeated
    table_side: int  # the position embeddings form a table_side x table_side grid


@dataclass(frozen=True, kw_only=True)
class PatchEmbedderSpec:
    """What Gemma-4-12B has in place of a tower: it embeds the patches, and has no transformer layers.

    Its tensors: patch_ln1, patch_dense, patch_ln2, pos_embedding, pos_norm and embedding_projection.
    """

    hidden_size: int
    norm_epsilon: float
    positions: int  # the number of position embeddings for each axis, x and y
    axes_first: bool = False  # pos_embedding is [x or y][position][hidden], not [position][x or y][hidden]


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    # The tower's tensors, named without a prefix such as `model.visual.`, and flattened to at most two dimensions.
    # MODULE.bias is renamed to MODULE_bias, since the loader refuses a matrix that has a `.bias` tensor.
    checkpoint: Checkpoint
    tower: GemmaTowerSpec | QwenTowerSpec | PatchEmbedderSpec
    patch_side: int  # in pixels
    pool_side: int  # each pool_side x pool_side square of patches becomes one token
    max_tokens: int  # the most tokens for one image
    channels_first: bool  # the tower reads a patch as [channel][y][x], not as [y][x][channel]
    mean: Colour  # for each of R, G and B, the tower reads (pixel value / 255 - mean) / deviation
    deviation: Colour
    bidirectional: bool  # in the target's sliding-window layers, all tokens of one image attend to each other
    pad_token: int  # takes the place of an image's tokens wherever an id is needed, as for per-layer embeddings
    # An image keeps its size if its pixel count is within this range. With None, each is scaled to `max_tokens`.
    pixel_range: tuple[int, int] | None = field(metadata=PYTHON_ONLY)
    image_token: int = field(metadata=PYTHON_ONLY)  # the template's placeholder for an image
    # The tokens to put before and after an image's own. None if the template writes them.
    enclosing_tokens: tuple[int, int] | None = field(metadata=PYTHON_ONLY)
    max_images: int = field(metadata=PYTHON_ONLY)  # in one prompt

    @property
    def token_side(self) -> int:
        return self.patch_side * self.pool_side


@dataclass(frozen=True, kw_only=True)
class Image:
    first: int = 0  # where the image's tokens start in the prompt; at least one text token follows them
    columns: int  # the image is a grid of columns x rows tokens
    rows: int
    pixels: bytes  # [y][x][red, green, blue]
    digest: tuple[int, ...]  # SHA-256 of the size and the pixels as eight 32-bit words, for the prefix cache

    @property
    def tokens(self) -> int:
        return self.columns * self.rows
