"""Image files as people send them, against transformers' processor."""

import base64
import io
import struct

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import transformers
from ampflash.checkpoints.vision.qwen3_5 import most_tokens
from ampflash.errors import RequestError
from ampflash.images.pixels import read_image
from ampflash.images.sizes import Sizing
from ampflash.images.sources import read_url
from hypothesis import example, given
from hypothesis import strategies as st
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

VISION = Sizing(token_side=48, max_tokens=280)
# Four quarters of flat colour, which even lossy formats keep nearly unchanged.
UPRIGHT = PIL.Image.fromarray(
    np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8).repeat(32, 0).repeat(64, 1)
)


def saved(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels_of(file):
    image = read_image(file, VISION)
    return np.frombuffer(image.pixels, np.uint8).reshape(image.rows * 48, image.columns * 48, 3).astype(int)


@given(st.integers(1, 30000), st.integers(1, 30000), st.sampled_from([70, 140, 280, 560, 1120]))
def test_token_counts_are_the_processor_s(width, height, budget):
    rows, columns = (side // 48 for side in get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3))
    assert Sizing(48, budget).grid(width, height) == (columns, rows)


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 2**21), st.integers(1, 2**22))
@example(1920, 1080, 2**16, 2**21)
@example(6400, 32, 2**10, 2**12)
@example(200, 1, 2**20, 2**20)
def test_qwen_s_token_counts_are_its_processor_s_and_within_the_plan(width, height, least, most):
    sizing = Sizing(32, most_tokens(least / 32**2, most / 32**2), (least, most))
    try:
        rows, columns = (side // 32 for side in smart_resize(height, width, 32, least, most))
    except ValueError:
        with pytest.raises(RequestError, match="too thin"):
            sizing.grid(width, height)
        return
    assert sizing.grid(width, height) == (columns, rows)
    assert 1 <= columns * rows <= sizing.max_tokens


@pytest.mark.parametrize("size", [(640, 480), (37, 1500), (2100, 900)])
def test_pixel_values_are_the_processor_s(size):
    picture = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))
    wanted = transformers.Gemma4ImageProcessorPil()([picture], return_tensors="np")
    pixels = pixels_of(saved(picture, "PNG", compress_level=0))
    patches = pixels.reshape(len(pixels) // 16, 16, -1, 16, 3).swapaxes(1, 2).reshape(-1, 768)
    assert len(patches) == 9 * wanted["num_soft_tokens_per_image"][0]
    np.testing.assert_allclose(patches / 255, wanted["pixel_values"][0, : len(patches)], atol=1e-6)


def sideways():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # EXIF orientation 6: rotate a quarter turn clockwise to display
    return saved(UPRIGHT.rotate(90, expand=True), "JPEG", exif=exif, quality=95)


def sideways_with_a_faulty_tag():
    """A rotated image whose EXIF XResolution tag is text, where a fraction belongs."""
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    return saved(UPRIGHT.rotate(90, expand=True), "JPEG", exif=exif, quality=95)


def with_a_hole():
    picture = np.array(UPRIGHT.convert("RGBA"))
    picture[32:, 64:] = 0  # black and fully transparent
    return PIL.Image.fromarray(picture)


FILES = {
    "JPEG": lambda: saved(UPRIGHT, "JPEG", quality=95, progressive=True),
    "rotated by EXIF": sideways,
    "rotated, with a faulty tag": sideways_with_a_faulty_tag,
    "unreadable EXIF": lambda: saved(UPRIGHT, "WEBP", lossless=True, exif=b"not EXIF at all"),
    "CMYK": lambda: saved(UPRIGHT.convert("CMYK"), "JPEG", quality=95),
    "a phone's JPEG with a second picture": lambda: saved(UPRIGHT, "MPO", save_all=True, append_images=[UPRIGHT]),
    "transparent PNG": lambda: saved(with_a_hole(), "PNG"),
    "transparent WebP": lambda: saved(with_a_hole(), "WEBP", lossless=True),
    "transparent GIF": lambda: saved(with_a_hole(), "GIF"),
    "animated GIF": lambda: saved(UPRIGHT, "GIF", save_all=True, append_images=[UPRIGHT.rotate(180)]),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_picture_looks_the_same_however_it_was_saved(kind):
    assert np.abs(pixels_of(FILES[kind]()) - pixels_of(saved(UPRIGHT, "PNG"))).mean() < 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_undone_as_pillow_does(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    file = saved(UPRIGHT, "PNG", exif=exif)
    assert (
        pixels_of(file) == pixels_of(saved(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))), "PNG"))
    ).all()


def test_grey_of_any_depth():
    grey = UPRIGHT.convert("L")
    wanted = pixels_of(saved(grey.convert("RGB"), "PNG"))
    for picture in (grey, grey.convert("LA"), PIL.Image.fromarray(np.array(grey).astype(np.uint16) * 257)):
        assert np.abs(pixels_of(saved(picture, "PNG")) - wanted).max() <= 1


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (lambda: b"", "not a PNG"),
        (lambda: saved(UPRIGHT, "TIFF"), "not a PNG"),
        (lambda: saved(UPRIGHT, "JPEG")[:-200], "damaged"),
        (lambda: saved(PIL.Image.new("1", (8193, 8192)), "PNG"), "at most 67,108,864 pixels"),
        (lambda: saved(PIL.Image.new("1", (14000, 14000)), "PNG"), "at most 67,108,864 pixels"),
    ],
)
def test_bad_files_are_refused(file, reason):
    with pytest.raises(RequestError, match=reason):
        read_image(file(), VISION)


def test_base64_as_encoders_write_it():
    data = bytes(range(256))
    plain = base64.b64encode(data).decode()
    spellings = (base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode(), plain.rstrip("="))
    for text in (plain, plain.replace("+", "%2B"), *spellings):
        assert read_url(f"data:image/png;base64,{text}", ()) == data
    for url in ("data:image/png;base64,!!!", "data:image/png,AAAA", "data:;base64,é"):
        with pytest.raises(RequestError, match="valid base64"):
            read_url(url, ())


def test_a_host_name_that_is_not_valid_punycode_is_refused():
    with pytest.raises(RequestError, match="Malformed A-label"):
        read_url("http://xn--/cat.png", ())
