"""The limits on Qwen's images, and the tokens that an image gets in a prompt."""

import json

import pytest
import transformers
from ampflash import StartupError
from ampflash.chat.conversation import Conversation
from ampflash.images.placement import ImagePlacer
from ampflash.options import EngineOptions
from ampflash.startup.configure import configure
from pictures import asking, data_url
from qwen3_5_models import qwen3_5_settings
from seeing_model import BEGIN, END, IMAGE

RELEASED = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}


def vision_of(folder, stored, given, **text):
    config = transformers.Qwen3_5Config(text_config=qwen3_5_settings(**text), image_token_id=IMAGE)
    config.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(stored))
    return configure(EngineOptions(model=str(folder), mm_processor_kwargs=given), (0,)).spec.vision


@pytest.mark.parametrize(
    ("stored", "given", "pixels", "tokens"),
    [
        (RELEASED, {}, (2**16, 2**21), 2048),
        ({}, {}, (2**16, 2**21), 2048),
        (RELEASED | {"min_pixels": 4096, "max_pixels": 2**20}, {}, (4096, 2**20), 1024),
        (RELEASED, {"max_pixels": 2**22}, (2**16, 2**22), 4096),
        (RELEASED, {"size": {"shortest_edge": 2**17, "longest_edge": 2**24}}, (2**17, 2**24), 16384),
    ],
)
def test_the_pixel_limits_are_the_flag_s_or_else_the_checkpoint_s_up_to_a_default(
    tmp_path, stored, given, pixels, tokens
):
    vision = vision_of(tmp_path, stored, given)
    assert (vision.pixel_range, vision.max_tokens) == (pixels, tokens)


@pytest.mark.parametrize("given", [{"max_pixels": 2**24 + 1}, {"min_pixels": 0}, {"size": {"longest_edge": "big"}}])
def test_impossible_limits_are_refused(tmp_path, given):
    with pytest.raises(StartupError, match="--mm-processor-kwargs"):
        vision_of(tmp_path, RELEASED, given)


def test_a_model_whose_rope_divides_the_axes_otherwise_serves_only_text(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [16, 8, 8]}
    assert vision_of(tmp_path, RELEASED, {}, rope_parameters=rope) is None


def test_an_image_s_tokens_stand_between_the_markers_that_the_template_wrote(tmp_path):
    placer = ImagePlacer(vision_of(tmp_path, RELEASED, {}), ())
    _, images = placer.read(Conversation(messages=asking(data_url("red", (1920, 1080)), data_url("red", (64, 64)))))
    tokens, placed = placer.place([5, BEGIN, IMAGE, END, BEGIN, IMAGE, END, 6], images)
    assert tokens == [5, BEGIN, *[IMAGE] * (60 * 34), END, BEGIN, *[IMAGE] * 64, END, 6]
    assert [image.first for image in placed] == [2, 2 + 60 * 34 + 2]
