"""A recurrent state that is saved, swapped to the host or preempted gives the same results as a cold run."""

from dataclasses import replace

import pytest
from draft_checks import assert_drafts_match
from driver import generate, generate_together, one_by_one, request, started
from mtp_reference import Mtp
from qwen3_5_models import FULL, LINEAR, qwen3_5
from random_models import assert_as_close_as_bf16, random_prompt, save

# So few tokens repeat by chance, so prompt lookup's drafts are often partly right.
VOCABULARY = 8
LOOKUP = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
SAMPLED = {"temperature": 1.0, "seed": 1, "top_logprobs": VOCABULARY}
LONGEST = 65_536
SIX_BLOCKS = 3600 << 10  # a block holds the one recurrent state, or up to 288 tokens


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = qwen3_5(
        layer_types=[LINEAR, FULL], linear_num_value_heads=8, vocab_size=VOCABULARY, max_position_embeddings=LONGEST
    )
    mtp = Mtp(model.model)
    return model, mtp.add_to(save(model, tmp_path_factory.mktemp("target"))), mtp


def text(length, seed):
    return random_prompt(length, VOCABULARY, seed=seed)


def diverging(tokens, length):
    """A prompt that shares exactly `length` tokens with `tokens`."""
    return [*tokens[:length], (tokens[length] + 1) % VOCABULARY, *text(5, length)]


@pytest.mark.parametrize(("drafter", "ranks"), [(None, 1), (MTP, 1), (MTP, 2)], ids=["plain", "mtp", "two ranks"])
def test_saved_states_that_went_to_the_host_match_transformers(target, device, drafter, ranks):
    """With MTP, another engine restored a state that included drafts beyond the reused prefix."""
    model, folder, mtp = target
    options = {"max_model_len": 400, "kv_cache_memory_bytes": SIX_BLOCKS // ranks, "enable_prefix_caching": True}
    prompt = text(200, 0)
    with started(folder, device, drafter=drafter, ranks=ranks, **options) as engine:
        assert engine.plan.cache_bytes < 7 * engine.plan.state_bytes
        whole = prompt + generate(engine, prompt, 140, resume_points=(150,), **SAMPLED).ids
        for seed in (1, 2, 3):
            generate(engine, text(130, seed), 1)
        cases = {
            len(whole) - 1: [*whole, 1, 2],
            199: prompt,
            196: diverging(prompt, 196),
            150: diverging(prompt, 150),
            0: diverging(prompt, 100),
        }
        replies = {cached: generate(engine, each, 12, trace_drafts=True, **SAMPLED) for cached, each in cases.items()}
    for cached, reply in replies.items():
        assert reply.events[0].cached_tokens == cached
        assert_as_close_as_bf16(model, cases[cached], reply)
        if drafter:
            assert_drafts_match(mtp, model, cases[cached], replace(reply, events=reply.events[:3]))


def test_a_cancelled_reply_is_reused_as_far_as_it_was_read(target, device):
    """The device is a round ahead of the host when the cancellation arrives."""
    model, folder, _ = target
    prompt, ids = text(40, 0), []
    with started(folder, device, drafter=LOOKUP, enable_prefix_caching=True, max_model_len=20_000) as engine:
        engine.submit(replace(request(prompt, 19_000, **SAMPLED), id=7))
        while len(ids) < 20:
            ids += [token.id for event in engine.drain(1.0) for token in event.tokens]
        engine.cancel(7)
        while engine.stats().busy:
            ids += [token.id for event in engine.drain(0.01) for token in event.tokens]
        ids += [token.id for event in engine.drain(0) for token in event.tokens]
        assert engine.stats().rounds_ahead > 0
        history = [*prompt, *ids, 1, 2]
        reply = generate(engine, history, 4, **SAMPLED)
    assert reply.events[0].cached_tokens == len(prompt + ids) - 1
    assert_as_close_as_bf16(model, history, reply)


@pytest.mark.parametrize("swap_space", [4, 0])
def test_a_preempted_state_is_swapped_exactly_or_else_computed_again(target, device, swap_space):
    model, folder, _ = target
    prompt = text(10, 0)
    with started(folder, device, swap_space=swap_space, max_model_len=1200, kv_cache_memory_bytes=SIX_BLOCKS) as engine:
        first, second = generate_together(engine, [request(prompt, 580, **SAMPLED)] * 2)
        stats = engine.stats()
    assert stats.preemptions > 0
    if swap_space:
        assert (second.exact, stats.prefill_tokens) == (first.exact, 2 * len(prompt))
    else:
        assert stats.prefill_tokens > 500
        assert_as_close_as_bf16(model, prompt, second)


def test_a_graph_that_served_another_sequence_gives_the_same_bits(target, device):
    """As the replies end one by one, each graph is replayed for other states, in other blocks and batch positions."""
    requests = [request(text(3 + seed, seed), 10 + 7 * (seed % 3), **SAMPLED) for seed in range(6)]
    with started(target[1], device, drafter=LOOKUP, max_num_seqs=3) as engine:
        alone = [reply.exact for reply in one_by_one(engine, requests)]
        assert [reply.exact for reply in generate_together(engine, requests)] == alone


def test_prefill_needs_no_more_scratch_at_a_long_context(target, device):
    length = LONGEST if device == "cuda" else 600
    prompt, tops = text(length - 1, 0), []
    for chunk in (2048, 500):
        options = {"max_num_seqs": 1, "max_num_batched_tokens": chunk}
        with started(target[1], device, max_model_len=256, **options) as engine:
            short = engine.plan.activation_bytes
        with started(target[1], device, max_model_len=LONGEST, **options) as engine:
            assert engine.plan.activation_bytes - short <= 4096  # the page table
            tops.append(dict(generate(engine, prompt, 1, **SAMPLED).tokens[0].top))
    assert tops[0] == pytest.approx(tops[1], abs=0.05)
