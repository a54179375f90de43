"""The size to which an image is scaled, in tokens, as the model's own image processor chooses it."""

import math
from typing import NamedTuple

from ampflash.errors import RequestError
from ampflash.specs.vision import MOST_ASPECT_RATIO


class Sizing(NamedTuple):
    """The fields of VisionSpec that decide an image's size."""

    token_side: int
    max_tokens: int
    pixel_range: tuple[int, int] | None = None

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The scaled image's (columns, rows), in tokens. `width` and `height` are the original's, in pixels."""
        if self.pixel_range is None:
            return self._largest_grid(width, height)
        return self._nearest_grid(width, height, *self.pixel_range)

    def _largest_grid(self, width: int, height: int) -> tuple[int, int]:
        """Gemma's rule: as large as `max_tokens` allows at the image's aspect ratio."""
        side = self.token_side
        factor = math.sqrt(self.max_tokens * side**2 / (width * height))
        columns, rows = math.floor(factor * width / side), math.floor(factor * height / side)
        if rows == 0:
            return min(width // height, self.max_tokens), 1
        if columns == 0:
            return 1, min(height // width, self.max_tokens)
        return columns, rows

    def _nearest_grid(self, width: int, height: int, least: int, most: int) -> tuple[int, int]:
        """Qwen's rule: the image's own size, unless that has fewer than `least` or more than `most` pixels."""
        if max(width, height) > MOST_ASPECT_RATIO * min(width, height):
            raise RequestError(
                f"An image of {width} x {height} pixels is too thin. One side may be at most {MOST_ASPECT_RATIO} "
                "times the other."
            )
        side = self.token_side
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > most:
            excess = math.sqrt(width * height / most)
            return max(1, math.floor(width / excess / side)), max(1, math.floor(height / excess / side))
        if columns * rows * side**2 < least:
            factor = math.sqrt(least / (width * height))
            return math.ceil(width * factor / side), math.ceil(height * factor / side)
        return columns, rows
