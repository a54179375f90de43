"""Prompts with images, against transformers' whole Gemma-4 on small random weights."""

from dataclasses import replace

import pytest
import torch
from ampflash import _native
from dflash_reference import random_weights
from driver import generate, generate_together, one_by_one, request, running, spec_of
from random_drafters import HIDDEN, TAPS, save_drafter, zlab
from random_models import save
from seeing_model import (
    BEGIN,
    TEXT_ONLY,
    assert_sees_as_well_as_bf16,
    picture,
    prompt_with,
    save_seeing,
    seeing_gemma,
    seeing_qwen,
)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    model = seeing_gemma()
    return model, save(model, tmp_path_factory.mktemp("seeing"))


@pytest.mark.parametrize(("small", "ranks", "chunk"), [(False, 1, 2048), (False, 2, 100), (True, 2, 50)])
def test_logprobs_match_transformers(seeing, tmp_path, device, small, ranks, chunk):
    model, folder = (model := seeing_gemma(small=True), save(model, tmp_path)) if small else seeing
    spec = spec_of(folder, device, ranks=ranks, max_num_batched_tokens=chunk)
    pictures = [picture(300, 200), picture(90, 700, seed=1)]
    prompt, images = prompt_with(spec, 60, pictures[0], 3, pictures[1], 5)
    with running(spec) as engine:
        reply = generate(engine, prompt, 6, images=images, **TEXT_ONLY)
    assert_sees_as_well_as_bf16(model, prompt, pictures, reply)


def test_a_dflash_drafter_reads_the_image_s_rows_and_changes_nothing(seeing, tmp_path, device):
    torch.manual_seed(1)
    config = zlab(num_target_layers=3)
    drafter = save_drafter(tmp_path, config, random_weights(HIDDEN, len(TAPS), 2))
    spec = spec_of(seeing[1], device, drafter=drafter, max_num_batched_tokens=100)
    with running(spec) as engine:
        replies = []
        for seed, most in ((0, 0), (0, 31), (1, 31)):
            prompt, images = prompt_with(spec, 50, picture(200, 200, seed), 4)
            settings = {"max_drafts": most, "trace_drafts": True, "allowed_tokens": (9,)}
            replies.append(generate(engine, prompt, 4, images=images, **settings))
    plain, drafted, other = replies
    assert drafted.exact == plain.exact != other.exact
    assert drafted.rounds[0].drafts[0].top != other.rounds[0].drafts[0].top


@pytest.mark.parametrize(("make", "cache_bytes"), [(seeing_gemma, 2**21), (seeing_qwen, 2**22)])
def test_a_tower_that_waits_on_the_host_gives_the_same_answer(tmp_path, device, make, cache_bytes):
    spec = spec_of(save_seeing(make(), tmp_path), device)
    prompt, images = prompt_with(spec, 10, picture(200, 200), 4)
    replies, on_host = [], []
    for each in (spec, replace(spec, kv_cache_bytes=cache_bytes)):  # a small cache moves the tower to the host
        with running(each) as engine:
            replies.append(generate(engine, prompt, 4, images=images).exact)
            on_host.append(engine.plan.host_weight_bytes > 0)
    assert on_host == [False, True]
    assert replies[0] == replies[1]


def test_a_prefix_is_reused_only_as_far_as_the_pixels_agree(seeing, device):
    lookup = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 7}
    spec = spec_of(seeing[1], device, enable_prefix_caching=True, drafter=lookup)
    first, other = picture(200, 200), picture(200, 200)
    other.putpixel((100, 100), (1, 2, 3))
    with running(spec) as engine:
        replies = []
        for each in (first, first, other):
            prompt, images = prompt_with(spec, 40, each, 80)
            # Ending with BEGIN makes prompt lookup match just before the image, whose tokens it must not draft.
            replies.append(
                generate(engine, [*prompt, BEGIN], 4, images=images, resume_points=(41,), presence_penalty=1)
            )
    assert [reply.events[0].cached_tokens for reply in replies] == [0, len(prompt), 41]
    assert replies[1].tokens[0].logprob == pytest.approx(replies[0].tokens[0].logprob, abs=0.02)


def test_a_prefix_may_end_inside_an_image(seeing, device):
    spec = spec_of(seeing[1], device, enable_prefix_caching=True)
    prompt, images = prompt_with(spec, 40, picture(200, 200), 200)
    with running(spec) as engine:
        generate(engine, prompt, 1, images=images, resume_points=(70,))
        changed = [*prompt[:110], 7]
        warm, cold = (generate(engine, changed, 1, images=images, cache_salt=salt) for salt in ("", "other"))
    assert (warm.events[0].cached_tokens, cold.events[0].cached_tokens) == (70, 0)
    assert warm.tokens[0].logprob == pytest.approx(cold.tokens[0].logprob, abs=0.02)


def test_requests_that_crowd_a_small_cache_get_their_solo_answers(seeing, device):
    spec = spec_of(seeing[1], device, max_model_len=400, kv_cache_memory_bytes=3 * 2**20, swap_space=0)
    prompts = [prompt_with(spec, 20 + 9 * seed, picture(150, 100, seed), 30) for seed in range(5)]
    requests = [request(prompt, 60, images=images, logit_bias=((9, 100.0),)) for prompt, images in prompts]
    with running(spec) as engine:
        assert engine.plan.concurrency < 2
        together = generate_together(engine, requests)
        alone = one_by_one(engine, requests)
    for crowded, solo in zip(together, alone, strict=True):
        assert crowded.tokens[-1].logprob == pytest.approx(solo.tokens[-1].logprob, abs=0.03)


def test_images_that_do_not_fit_their_prompt_are_refused(seeing):
    spec = spec_of(seeing[1], "cpu")
    prompt, (image,) = prompt_with(spec, 3, picture(200, 200), 1)
    bad = ([replace(image, first=9)], [image, image], [replace(image, rows=1)], [replace(image, columns=99)])
    with running(spec) as engine:
        for images in bad:
            with pytest.raises(_native.InvalidRequest, match="image's"):
                generate(engine, prompt, 1, images=tuple(images))
    with running(replace(spec, vision=None)) as engine, pytest.raises(_native.InvalidRequest, match="no images"):
        generate(engine, prompt, 1, images=(image,))
