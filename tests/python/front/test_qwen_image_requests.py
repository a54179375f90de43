"""The limits on Qwen's images, and the tokens that an image gets in a prompt."""

import json

import pytest
import transformers
from ampflash import LLM, SamplingParams, StartupError
from ampflash.chat.conversation import Conversation
from ampflash.images.placement import ImagePlacer
from ampflash.options import EngineOptions
from ampflash.startup.configure import configure
from pictures import asking, data_url
from qwen3_5_models import FULL, qwen3_5_settings
from released import QWEN_TEMPLATES
from seeing_model import IMAGE, save_seeing, seeing_qwen
from tokenizers import Tokenizer
from vocabularies import with_qwen_like_tokenizer

RELEASED = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
STAND_IN = """
{%- for message in messages %}<|im_start|>
    {%- for part in message.content if message.content and message.content is not string %}
        {{- part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}
    {%- endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant"""
TEMPLATES = {"stand-in": STAND_IN} | {
    path.stem: text for path in QWEN_TEMPLATES if MARKERS[1] in (text := path.read_text())
}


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


def test_a_screenshot_keeps_its_size_by_default(tmp_path):
    placer = ImagePlacer(vision_of(tmp_path, RELEASED, {}), ())
    _, images = placer.read(Conversation(messages=asking(data_url("red", (1920, 1080)), data_url("red", (64, 64)))))
    assert [(image.columns, image.rows) for image in images] == [(60, 34), (8, 8)]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chat_shows_each_image_between_the_markers_that_the_template_wrote(tmp_path, template):
    folder = with_qwen_like_tokenizer(tmp_path, TEMPLATES[template])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    begin, image, end = map(tokenizer.token_to_id, MARKERS)
    model = seeing_qwen(layer_types=[FULL])
    model.config.image_token_id = image
    save_seeing(model, folder)

    def answer(colour):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "1", "content": asking(data_url(colour, (128, 64)))[0]["content"]}
        question = asking(data_url("red"), text=f"Is {MARKERS[1]} text?")
        messages = [*question, {"role": "assistant", "tool_calls": [call]}, result]
        return llm.chat(messages, SamplingParams(max_tokens=1, temperature=0, logprobs=1))[0]

    with LLM(str(folder), device="cpu", max_model_len=2048) as llm:
        green, blue = answer("green"), answer("blue")
    markers = [token for token in green.prompt_token_ids if token in (begin, image, end)]
    assert markers == [begin, *[image] * 9, end, begin, *[image] * 8, end]
    assert green.outputs[0].logprobs != blue.outputs[0].logprobs
