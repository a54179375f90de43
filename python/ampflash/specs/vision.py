"""Gemma-4's vision tower, and the images that it is given."""

from dataclasses import dataclass, field

from ampflash.specs.marks import PYTHON_ONLY
from ampflash.specs.weights import Checkpoint


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    # The vision tower's tensors, under the names that C++ expects: input_proj, columns, rows, layers.N.* (as in a text
    # model), std_bias, std_scale and embedding_projection.
    checkpoint: Checkpoint
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    head_dim: int
    norm_epsilon: float
    rope_theta: float
    patch_side: int  # in pixels
    pool_side: int  # each pool_side x pool_side square of patches becomes one token
    max_tokens: int  # the most tokens for one image
    standardize: bool
    clipped: bool  # each matmul of a layer clamps its input and output to bounds from the checkpoint
    pad_token: int  # the token whose per-layer embeddings Gemma uses at an image's positions
    bidirectional: bool  # in the target's sliding-window layers, all tokens of one image attend to each other
    # The template's image placeholder, the tokens that enclose an image, and the most images in one prompt.
    image_token: int = field(metadata=PYTHON_ONLY)
    begin_token: int = field(metadata=PYTHON_ONLY)
    end_token: int = field(metadata=PYTHON_ONLY)
    max_images: int = field(metadata=PYTHON_ONLY)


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
