"""Qwen3.5's vision tower and multimodal RoPE, against transformers on small random weights."""

import pytest
import torch
from draft_checks import assert_drafts_match, chains_in
from driver import generate, generate_together, request, running, spec_of
from mtp_reference import SeeingMtp
from qwen3_5_models import FULL, LINEAR
from random_drafters import HIDDEN, plain_dflash
from seeing_model import (
    TEXT_ONLY,
    assert_sees_as_well_as_bf16,
    picture,
    prompt_with,
    reference_inputs,
    save_seeing,
    seeing_qwen,
)

WIDE, TALL, TINY = picture(330, 200), picture(60, 300, seed=1), picture(20, 30, seed=2)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    model = seeing_qwen()
    return model, save_seeing(model, tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize(("ranks", "chunk"), [(1, 2048), (2, 23)])
def test_logprobs_match_transformers_also_where_chunks_cut_images(seeing, device, ranks, chunk):
    model, folder = seeing
    spec = spec_of(folder, device, ranks=ranks, max_num_batched_tokens=chunk)
    prompt, images = prompt_with(spec, 8, WIDE, 3, TALL, TINY, 2)
    assert [image.tokens for image in images] == [60, 18, 6]
    with running(spec) as engine:
        assert engine.plan.max_chunk == chunk
        reply = generate(engine, prompt, 6, images=images, **TEXT_ONLY)
    assert_sees_as_well_as_bf16(model, prompt, [WIDE, TALL, TINY], reply)


def test_a_screenshot_through_a_tower_of_full_width(tmp_path, device):
    if device == "cpu":
        pytest.skip("8,160 patches take minutes on a CPU")
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "num_position_embeddings": 2304}
    model = seeing_qwen(tower=tower, max_position_embeddings=4096)
    size = {"shortest_edge": 2**16, "longest_edge": 2**21}
    spec = spec_of(save_seeing(model, tmp_path), device, mm_processor_kwargs={"size": size}, max_num_batched_tokens=512)
    screenshot = picture(1920, 1080)
    prompt, images = prompt_with(spec, 8, screenshot, 2)
    with running(spec) as engine:
        reply = generate(engine, prompt, 4, images=images, **TEXT_ONLY)
    assert_sees_as_well_as_bf16(model.cuda(), prompt, [screenshot], reply, size=size)


def test_requests_in_one_step_keep_their_own_positions(seeing, device):
    """The prompts share one prefill step. The replies end at different times, and some drafts are accepted."""
    model, folder = seeing
    lookup = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 5}
    spec = spec_of(folder, device, enable_prefix_caching=True, drafter=lookup)
    cases = [([WIDE], 4), ([TINY], 16), ([TALL, WIDE], 10)]
    prompts = [prompt_with(spec, 5 + index, *pictures, 3) for index, (pictures, _) in enumerate(cases)]
    settings = {"allowed_tokens": (5, 6), "top_logprobs": 2}  # few tokens, so that lookup finds drafts
    requests = [
        request(prompt, length, images=images, **settings)
        for (prompt, images), (_, length) in zip(prompts, cases, strict=True)
    ]
    with running(spec) as engine:
        replies = generate_together(engine, requests)
    assert any(any(reply.accepted) for reply in replies)
    for (prompt, _), (pictures, _), reply in zip(prompts, cases, replies, strict=True):
        assert_sees_as_well_as_bf16(model, prompt, pictures, reply)


@pytest.mark.parametrize("point", [70, 130])
def test_a_reused_prefix_may_end_inside_an_image_or_after_it(seeing, device, point):
    model, folder = seeing
    spec = spec_of(folder, device, enable_prefix_caching=True)
    first, images = prompt_with(spec, 40, WIDE, 200)
    prompt = [*first[: max(point, 102)], 7, 8]
    with running(spec) as engine:
        generate(engine, first, 1, images=images, resume_points=(point,))
        reply = generate(engine, prompt, 4, images=images, **TEXT_ONLY)
    assert reply.events[0].cached_tokens == point
    assert_sees_as_well_as_bf16(model, prompt, [WIDE], reply)


def test_a_preempted_request_reads_its_image_again(tmp_path, device):
    model = seeing_qwen(layer_types=[FULL], num_attention_heads=1, num_key_value_heads=1)
    folder = save_seeing(model, tmp_path)
    spec = spec_of(folder, device, max_model_len=640, kv_cache_memory_bytes=1200 * 1024, swap_space=0)
    prompts = [prompt_with(spec, 5 + index, TALL, 3) for index in range(2)]
    with running(spec) as engine:
        replies = generate_together(
            engine, [request(text, 600, images=images, **TEXT_ONLY) for text, images in prompts]
        )
        assert engine.stats().preemptions > 0
    assert_sees_as_well_as_bf16(model, prompts[1][0], [TALL], replies[1])


def test_trees_from_the_mtp_layer_follow_an_image_on_two_ranks(seeing, tmp_path, device):
    model = seeing[0]
    mtp = SeeingMtp(model, [TALL])
    spec = spec_of(
        mtp.add_to(save_seeing(model, tmp_path)), device, ranks=2, drafter={"method": "mtp"}, max_model_len=256
    )
    prompt, images = prompt_with(spec, 3, TALL, 1)
    with running(spec) as engine:
        reply = generate(engine, prompt, 3, images=images, tree_rows=6, trace_drafts=True, **TEXT_ONLY)
    assert len(chains_in(reply.rounds[0])) > 1
    assert_sees_as_well_as_bf16(model, prompt, [TALL], reply)
    assert_drafts_match(mtp, model, prompt, reply)


class WithPictures(torch.nn.Module):
    """Presents a model whose prompts hold these pictures as the text model that DFlash's reference expects."""

    def __init__(self, model, pictures):
        super().__init__()
        self.whole, self.pictures, self.config, self.lm_head = model, pictures, model.config.text_config, model.lm_head

    def get_input_embeddings(self):
        return self.whole.get_input_embeddings()

    def forward(self, ids, **options):
        return self.whole.model(**reference_inputs(self.whole, ids[0].tolist(), self.pictures), **options)


def test_dflash_keeps_plain_positions_after_an_image(tmp_path, device):
    model = seeing_qwen(hidden_size=HIDDEN, layer_types=[FULL, LINEAR, LINEAR, FULL])
    reference = plain_dflash(tmp_path, 1000)
    spec = spec_of(save_seeing(model, tmp_path / "target"), device, drafter=tmp_path, max_model_len=256)
    prompt, images = prompt_with(spec, 3, TALL, 1)
    with running(spec) as engine:
        reply = generate(engine, prompt, 3, images=images, trace_drafts=True, **TEXT_ONLY)
    assert_drafts_match(reference, WithPictures(model, [TALL]), prompt, reply)
