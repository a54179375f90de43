"""Decodes and resizes an image for the vision encoder, as the model's own image processor does."""

import hashlib
import io
import struct
from functools import lru_cache

import PIL.Image
from PIL.Image import Transpose

from ampflash.errors import RequestError
from ampflash.images.sizes import Sizing
from ampflash.key_scope import API_KEY
from ampflash.specs.vision import Image, VisionSpec

MOST_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_EXIF_ORIENTATION = 0x112
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def read_image(file: bytes, vision: VisionSpec) -> Image:
    """Decodes and resizes an image. Results are cached, because each turn of a conversation resends its images."""
    sizing = Sizing(vision.token_side, vision.max_tokens, vision.pixel_range)
    known = _remembered(API_KEY.get(), hashlib.sha256(file).digest(), sizing)
    if not known:
        known.append(_scaled(file, sizing))
    return known[0]


@lru_cache(maxsize=64)
def _remembered(*_key: object) -> list[Image]:
    """The cache's slot for a key: a list that starts empty, and to which the caller adds the image."""
    return []


def _scaled(file: bytes, sizing: Sizing) -> Image:
    picture = _decode(file)
    columns, rows = sizing.grid(*picture.size)
    side = sizing.token_side
    pixels = picture.resize((columns * side, rows * side), PIL.Image.Resampling.BICUBIC).tobytes()
    digest = hashlib.sha256(struct.pack("2i", columns, rows) + pixels).digest()
    return Image(columns=columns, rows=rows, pixels=pixels, digest=struct.unpack("8I", digest))


def _decode(file: bytes) -> PIL.Image.Image:
    """Decodes an image, or an animation's first frame, to upright RGB with white behind any transparency."""
    too_large = RequestError(f"An image may have at most {MOST_PIXELS:,} pixels. Send a smaller copy.")
    try:
        picture: PIL.Image.Image = PIL.Image.open(io.BytesIO(file), formats=_FORMATS)
        if picture.width * picture.height > MOST_PIXELS:
            raise too_large
        picture = _upright(picture)
        if picture.mode.startswith("I"):  # 16-bit grey: scale to 0-255, as `convert` would clip levels above 255
            picture = picture.point(lambda level: level / 257)
        if picture.has_transparency_data:
            picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except RequestError:
        raise
    except PIL.UnidentifiedImageError:
        raise RequestError("An image is not a PNG, JPEG, WebP or GIF file.") from None
    except Exception as error:  # each of Pillow's decoders has exceptions of its own
        raise RequestError(f"An image is damaged: {error}.") from None


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Applies the EXIF orientation.

    Pillow's exif_transpose is not used, since it also rewrites the EXIF tags, and fails if an unrelated one is damaged.
    """
    picture.load()
    try:
        turn = _UPRIGHT.get(picture.getexif().get(_EXIF_ORIENTATION, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return picture
    return picture if turn is None else picture.transpose(turn)
