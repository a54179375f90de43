"""Qwen3.5's vision tower and multimodal RoPE, against transformers on small random weights."""

from dataclasses import replace

import pytest
from driver import generate, generate_together, request, running, spec_of
from seeing_model import TEXT_ONLY, assert_sees_as_well_as_bf16, picture, prompt_with, save_seeing, seeing_qwen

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


def test_requests_in_one_step_keep_their_own_positions(seeing, device):
    """The prompts are packed into one prefill step. The replies end at different times, and are drafted as trees."""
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


def test_a_tower_that_waits_on_the_host_gives_the_same_answer(seeing, device):
    spec = spec_of(seeing[1], device)
    prompt, images = prompt_with(spec, 10, TALL, 4)
    replies, on_host = [], []
    for each in (spec, replace(spec, kv_cache_bytes=2**22)):  # a small cache moves the tower to the host
        with running(each) as engine:
            replies.append(generate(engine, prompt, 4, images=images).exact)
            on_host.append(engine.plan.host_weight_bytes > 0)
    assert on_host == [False, True]
    assert replies[0] == replies[1]
