"""Drafting for Qwen3.5: its own MTP layer, DFlash and its variants, against references that keep no cache."""

import copy
from dataclasses import replace
from functools import cache

import pytest
import torch
from driver import generate, generate_together, request, running, spec_of, started
from mtp_reference import Mtp
from qwen3_5_models import FULL, LINEAR, qwen3_5
from random_models import random_prompt, save
from test_chained_drafters import FEW, MANY, SAMPLED, assert_drafts_match, chains_in, dspine, successor, zlab_dflash2
from test_dflash import HIDDEN, zlab

TREES = {"method": "mtp"}
CHAINS = TREES | {"num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    """Makes a model with an MTP layer. Gives the reference target, the reference layer and their folder."""

    @cache
    def make(vocabulary, build=qwen3_5):
        model = build(vocab_size=vocabulary, layer_types=[LINEAR, FULL], max_position_embeddings=2**15)
        if vocabulary == FEW:
            model.lm_head.weight.data /= 8
        mtp = Mtp(model.model)
        return model, mtp, mtp.add_to(save(model, tmp_path_factory.mktemp("mtp")))

    return make


def traced(reply):
    return [[draft.top for draft in event.drafts] for event in reply.rounds]


@pytest.mark.parametrize("ranks", [1, 2])
def test_chains_match_after_a_prompt_of_several_chunks(with_mtp, device, ranks):
    model, mtp, folder = with_mtp(MANY)
    prompt = random_prompt(70, MANY)
    with started(folder, device, drafter=CHAINS, ranks=ranks, max_num_batched_tokens=32, max_model_len=256) as engine:
        reply = generate(engine, prompt, 4, trace_drafts=True)
    assert [len(event.drafts) for event in reply.rounds] == [3, 3, 3]
    assert_drafts_match(mtp, model, prompt, reply)


def test_every_node_of_a_tree_attends_to_its_own_path(with_mtp, device):
    model, mtp, folder = with_mtp(FEW)
    rounds = []
    for ranks, lengths, rows in ((1, [30], 16), (2, [1, 9], 8)):  # the two short prompts share a prefill step
        prompts = [random_prompt(length, FEW) for length in lengths]
        requests = [request(each, 10, tree_rows=rows, trace_drafts=True, temperature=0.3, seed=3) for each in prompts]
        with started(
            folder, device, drafter=TREES, ranks=ranks, enable_prefix_caching=True, max_model_len=256
        ) as engine:
            replies = generate_together(engine, requests)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_drafts_match(mtp, model, prompt, reply)
            rounds += reply.rounds[:-1]
    assert all(len(chains_in(event)) >= 2 for event in rounds)
    accepted = (zip(event.tokens[: event.accepted], event.drafts, strict=False) for event in rounds)
    assert any(token.id != draft.id for pairs in accepted for token, draft in pairs), "no other branch was accepted"


def test_prompts_that_part_after_a_shared_prefix_keep_their_own_last_entry(with_mtp, device):
    """The entry at a prefix's last position holds the token after it, which is not shared."""
    model, mtp, folder = with_mtp(MANY)
    with started(folder, device, drafter=CHAINS, enable_prefix_caching=True, max_model_len=512) as engine:
        for fork in (32, 48, 53):  # at the end of a page, and inside one
            shared = random_prompt(fork, MANY, seed=fork)
            first, second = shared + [5] * 40, [*shared, 6]
            ask = {"max_tokens": 2, "trace_drafts": True, "resume_points": (fork, len(first))}
            generate(engine, first, **ask)
            before = generate(engine, [*first, 7], **ask)
            other = generate(engine, second, **ask)
            after = generate(engine, [*first, 7], **ask)
            assert other.events[0].cached_tokens == fork
            assert before.events[0].cached_tokens == after.events[0].cached_tokens > fork
            assert traced(after) == traced(before)
            assert_drafts_match(mtp, model, second, other)


def test_drafts_go_on_from_a_reused_reply_and_after_rounds_without_drafts(with_mtp, device):
    model, mtp, folder = with_mtp(FEW)
    prompt = random_prompt(40, FEW)
    with started(folder, device, drafter=CHAINS, enable_prefix_caching=True, max_model_len=256) as engine:
        for max_drafts in (3, 0):
            prompt = prompt + generate(engine, prompt, 8, max_drafts=max_drafts, **SAMPLED).ids
        reply = generate(engine, prompt, 2, trace_drafts=True)
    assert reply.events[0].cached_tokens >= len(prompt) - 2
    assert_drafts_match(mtp, model, prompt, reply)


def test_drafts_still_match_far_into_a_long_prompt(with_mtp, device):
    """Another engine's MTP acceptance fell to zero for good after 14,500 tokens."""
    if device == "cpu":
        pytest.skip("so long a prompt takes minutes on a CPU")
    model, _, folder = with_mtp(MANY)
    prompt = random_prompt(16_500, MANY)
    with started(folder, device, drafter=CHAINS | {"num_speculative_tokens": 2}, max_model_len=17_000) as engine:
        reply = generate(engine, prompt, 2, trace_drafts=True)
    on_card = copy.deepcopy(model).cuda()
    assert_drafts_match(Mtp(on_card.model), on_card, prompt, reply)


@pytest.mark.parametrize("cache_type", ["auto", "int4_per_token_head"])
def test_a_rounded_layer_changes_no_answer(with_mtp, device, cache_type):
    _, _, folder = with_mtp(FEW)
    requests = [request(random_prompt(10 + 5 * seed, FEW, seed), 12 + seed, **SAMPLED) for seed in range(2)]
    shared = {"kv_cache_dtype": cache_type, "max_model_len": 256}
    with started(folder, device, **shared) as engine:
        plain = generate_together(engine, requests)
    with started(
        folder, device, drafter=CHAINS, drafter_precision="int4", drafter_head_precision="int4", **shared
    ) as engine:
        drafted = generate_together(engine, requests)
    assert [reply.exact for reply in drafted] == [reply.exact for reply in plain]
    assert all(sum(reply.accepted) > 0 for reply in drafted)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_head_skips_rare_tokens_unless_the_text_has_them(with_mtp, device, ranks):
    model, mtp, folder = with_mtp(1000)
    rare = range(256, 896)
    spec = spec_of(folder, device, drafter=CHAINS, ranks=ranks, max_model_len=256)
    english, foreign = random_prompt(12, rare.start), random_prompt(12, 1000)
    with running(replace(spec, drafter=replace(spec.drafter, rare_tokens=(rare.start, rare.stop)))) as engine:
        without, whole = (generate(engine, prompt, 2, trace_drafts=True) for prompt in (english, foreign))
    assert_drafts_match(mtp, model, foreign, whole)

    class WithoutRareTokens:
        def draft_logits(self, *arguments):
            return mtp.draft_logits(*arguments).index_fill(1, torch.tensor(rare), -1000)

    assert_drafts_match(WithoutRareTokens(), model, english, without)


def plain_dflash(folder, vocabulary):
    return successor(folder, vocabulary, zlab(), {}, layers=((True, True), (False, False)))


@pytest.mark.parametrize(("make_drafter", "ranks"), [(plain_dflash, 1), (zlab_dflash2, 2), (dspine, 2)])
def test_dflash_reads_both_kinds_of_layer_after_trees_and_a_reused_prefix(tmp_path, device, make_drafter, ranks):
    model = qwen3_5(vocab_size=FEW, hidden_size=HIDDEN, layer_types=[FULL, LINEAR, LINEAR, FULL])
    model.lm_head.weight.data /= 8
    (tmp_path / "drafter").mkdir()
    reference = make_drafter(tmp_path / "drafter", FEW)
    options = {"drafter": {"model": str(tmp_path / "drafter")}, "ranks": ranks, "enable_prefix_caching": True}
    prompt = random_prompt(36, FEW)
    with started(save(model, tmp_path / "target"), device, max_model_len=256, **options) as engine:
        first = generate(engine, prompt, 7, tree_rows=8, trace_drafts=True, **SAMPLED)
        second = generate(engine, prompt + first.ids, 2, tree_rows=8, trace_drafts=True)
    assert any(first.accepted[:-1])
    assert second.events[0].cached_tokens >= len(prompt)
    for text, reply in ((prompt, first), (prompt + first.ids, second)):
        assert_drafts_match(reference, model, text, reply)
