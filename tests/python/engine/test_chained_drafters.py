"""Tests the drafters in which each draft token depends on the previous one: Gemma's MTP and DFlash's variants."""

from dataclasses import replace

import pytest
from ampflash import StartupError, _native
from draft_checks import assert_drafts_match, chains_in
from driver import generate, generate_together, one_by_one, request, spec_of, started
from random_drafters import (
    FEW,
    MANY,
    SAMPLED,
    assistant,
    clustered_assistant,
    dflash2,
    dspark,
    dspine,
    redhat_dspark,
    set_up,
    zlab_dflash2,
)
from random_models import random_prompt


@pytest.mark.parametrize(
    "drafter", [assistant, clustered_assistant, dflash2, zlab_dflash2, dspark, redhat_dspark, dspine]
)
def test_drafts_match_the_reference_in_every_round(tmp_path, device, drafter):
    model, reference, pair = set_up(tmp_path, drafter, MANY)
    prompt = random_prompt(45, MANY)
    for ranks in (1, 2):
        with started(**pair, device=device, ranks=ranks, max_num_batched_tokens=32) as engine:
            reply = generate(engine, prompt, 4, trace_drafts=True)
        assert_drafts_match(reference, model, prompt, reply)


@pytest.mark.parametrize("drafter", [clustered_assistant, zlab_dflash2, dspark])
def test_two_ranks_expand_the_same_drafts_from_their_halves_of_the_head(tmp_path, device, drafter):
    model, reference, pair = set_up(tmp_path, drafter, MANY, trees=True)
    prompt = random_prompt(45, MANY)
    with started(**pair, device=device, ranks=2) as engine:
        reply = generate(engine, prompt, 2, tree_rows=8, trace_drafts=True)
    assert len(chains_in(reply.rounds[0])) >= 3
    assert_drafts_match(reference, model, prompt, reply)


@pytest.mark.parametrize(("drafter", "length"), [(assistant, 10), (dflash2, 2), (redhat_dspark, 2), (dspine, 2)])
def test_every_node_of_a_tree_has_the_proposals_of_its_own_path(tmp_path, device, drafter, length):
    model, reference, pair = set_up(tmp_path, drafter, FEW, trees=True)
    prompts = [random_prompt(30, FEW), random_prompt(2, FEW)]  # longer than the window, and shorter than the beam
    requests = [request(prompt, length, tree_rows=12, trace_drafts=True, **SAMPLED) for prompt in prompts]
    with started(**pair, device=device, enable_prefix_caching=True) as engine:
        replies = generate_together(engine, requests)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert all(len(chains_in(event)) >= 4 for event in reply.rounds)
        assert_drafts_match(reference, model, prompt, reply)
    # For the MTP drafter, make sure that the test covered accepting a branch other than the first chain.
    assert drafter is not assistant or any(
        token.id != draft.id
        for reply in replies
        for event in reply.rounds[:-1]
        for token, draft in zip(event.tokens[: event.accepted], event.drafts, strict=False)
    )


@pytest.mark.parametrize("drafter", [assistant, dflash2, dspark])
def test_64_sequences_draft_trees_at_once(tmp_path, device, drafter):
    model, reference, pair = set_up(tmp_path, drafter, FEW, trees=True)
    prompts = [random_prompt(3, FEW, seed) for seed in range(64)]
    requests = [
        request(prompt, 5, tree_rows=2, trace_drafts=True, temperature=2.0, seed=seed)
        for seed, prompt in enumerate(prompts)
    ]
    with started(**pair, device=device, max_num_seqs=64, max_model_len=64, enable_prefix_caching=True) as engine:
        replies = generate_together(engine, requests)
    assert any(len(event.drafts) <= 2 and event.accepted for reply in replies for event in reply.rounds)
    if drafter is assistant:  # DFlash's block size changes with the batch size, so its reference differs
        assert_drafts_match(reference, model, prompts[-1], replies[-1])


def test_a_beam_s_rows_read_a_rounded_cache_as_a_chain_does(tmp_path, device):
    _, _, pair = set_up(tmp_path, assistant, MANY, trees=True)
    with started(**pair, device=device, kv_cache_dtype="int8_per_token_head") as engine:
        replies = [generate(engine, random_prompt(30, MANY), 2, tree_rows=rows, trace_drafts=True) for rows in (3, 24)]
    (chain,), beam = (chains_in(reply.rounds[0]) for reply in replies)
    assert len(beam) >= 8
    same_path = next(each for each in beam if each[0].id == chain[0].id)
    assert [logit for _, logit in same_path[1].top] == pytest.approx([logit for _, logit in chain[1].top], abs=0.05)


@pytest.mark.parametrize("drafter", [assistant, dflash2, redhat_dspark])
def test_sampled_chains_are_the_same_in_any_company_and_change_no_answer(tmp_path, device, drafter):
    model, reference, pair = set_up(tmp_path, drafter, FEW)
    requests = [request(random_prompt(20 + 5 * seed, FEW, seed), 14 + seed, **SAMPLED) for seed in range(3)]
    with started(pair["model"], device) as engine:
        plain = generate_together(engine, requests)
    with started(**pair, device=device) as engine:
        together = generate_together(engine, requests)
        # Neither running alone nor tracing the drafts may change which drafts are accepted.
        alone = one_by_one(engine, [replace(each, trace_drafts=True) for each in requests])
    assert [reply.exact for reply in together] == [reply.exact for reply in plain]
    assert [reply.accepted for reply in together] == [reply.accepted for reply in alone]
    best = max(range(3), key=lambda index: sum(alone[index].accepted[:-1]))
    assert max(alone[best].accepted[:-1]) > 1
    assert_drafts_match(reference, model, list(requests[best].prompt), alone[best])


def test_the_assistant_drafts_from_a_reused_reply_and_a_long_chunk(tmp_path, device):
    model, reference, pair = set_up(tmp_path, assistant, MANY)
    prompt = random_prompt(150, MANY)
    with started(**pair, device=device, enable_prefix_caching=True) as engine:
        first = generate(engine, prompt, 3, trace_drafts=True)
        second = generate(engine, prompt + first.ids, 3, trace_drafts=True)
    assert second.events[0].cached_tokens >= len(prompt)
    assert_drafts_match(reference, model, prompt, first)
    assert_drafts_match(reference, model, prompt + first.ids, second)


def test_preemption_changes_no_bit_of_the_assistant_s_drafts(tmp_path, device):
    _, _, pair = set_up(tmp_path, assistant, FEW)
    pair["drafter"]["num_speculative_tokens"] = 1
    long = request([5, 6, 7], 1200, trace_drafts=True, **SAMPLED)
    with started(**pair, device=device, max_model_len=1280, kv_cache_memory_bytes=3500 << 10) as engine:
        replies = generate_together(engine, [long] * 2)
        assert engine.stats().preemptions > 0
    first, second = ([event.drafts[0].top for event in reply.rounds] for reply in replies)
    assert first == second


@pytest.mark.parametrize("drafter", [clustered_assistant, dflash2, redhat_dspark, dspine])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_rounded_drafters_change_no_answer_with_a_rounded_cache(tmp_path, device, drafter, load_format):
    _, _, pair = set_up(tmp_path, drafter, FEW)
    shared = {"device": device, "load_format": load_format, "kv_cache_dtype": "fp8", "embedding_precision": "int8"}
    with started(pair["model"], **shared) as engine:
        plain = generate(engine, [5, 6, 7], 12, **SAMPLED)
    with started(**pair, **shared, drafter_precision="int4", drafter_head_precision="int4") as engine:
        drafted = generate(engine, [5, 6, 7], 12, **SAMPLED)
    assert drafted.exact == plain.exact
    assert sum(drafted.accepted) > 0


def test_an_assistant_of_another_target_is_refused(tmp_path):
    _, _, pair = set_up(tmp_path, assistant, FEW)
    assistant(tmp_path / "drafter", FEW, backbone_hidden_size=256)
    with pytest.raises(StartupError, match="hidden size of 256, and the target's is 192"):
        spec_of(**pair, device="cpu")
    assistant(tmp_path / "drafter", FEW, {"num_key_value_heads": 4})
    with pytest.raises(_native.Error, match="layer 0 reads the keys of the target's layer 2"):
        _native.plan(spec_of(**pair, device="cpu"))
