"""Draft trees give the same tokens as plain decoding, except at near ties, in fewer rounds than chains."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from ampflash.specs import AutotuneSpec
from driver import MINIATURE_STOPS, generate, generate_together, request, running, spec_of, started
from miniature_cases import acceptance_length, assert_target_matches, drafter_of


def timed_as(seconds):
    """Fake matmul timings, so that the engine chooses the same draft tree sizes on any machine."""
    counts = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
    return AutotuneSpec(known={f"rounds: seconds for {rows} rows of bf16 matmuls": seconds(rows) for rows in counts})


def case_requests(expected, **settings):
    return [
        request(case["prompt_token_ids"], case["max_tokens"], stop_tokens=MINIATURE_STOPS, top_logprobs=20, **settings)
        for case in expected.values()
    ]


@pytest.mark.parametrize(("drafter", "ranks"), [("drafter-zlab", 1), ("drafter-speculators", 2)])
def test_trees_give_the_reference_answers(miniature, expected, device, drafter, ranks):
    settings = {"drafter": drafter_of(miniature, drafter), "ranks": ranks, "max_num_seqs": 3}
    spec = spec_of(miniature / "target-autoround", device, **settings)
    with running(replace(spec, autotune=timed_as(lambda rows: max(1, rows / 18)))) as engine:
        fixed = generate_together(engine, case_requests(expected, tree_rows=16))
        adapting = generate_together(engine, case_requests(expected))
    for (name, case), *replies in zip(expected.items(), fixed, adapting, strict=True):
        for reply in replies:
            assert_target_matches(reply, case["targets"]["target-autoround"], name)
    # Tree sizes must vary, since the batch's budget of draft tokens goes to the likeliest drafts.
    assert len({event.drafted for reply in fixed for event in reply.rounds}) > 8
    assert sum(sum(reply.accepted) for reply in adapting) > 0


@pytest.mark.parametrize("cache", ["auto", "int8_per_token_head", "int4_per_token_head"])
def test_a_tree_s_accepted_rows_leave_the_cache_as_plain_decoding_would(miniature, expected, device, cache):
    """Sampling often accepts side branches, whose KV entries must be moved. A wrong move changes later logprobs."""
    prompt = expected["code"]["prompt_token_ids"]
    with started(miniature / "target-autoround", device, drafter=drafter_of(miniature), kv_cache_dtype=cache) as engine:
        compared = 0
        for seed in range(3):
            plain, tree = (
                generate(engine, prompt, 150, temperature=0.9, seed=seed, **settings)
                for settings in ({"max_drafts": 0}, {"tree_rows": 32})
            )
            assert not any(event.drafted for event in plain.events)
            for wanted, found in zip(plain.tokens, tree.tokens, strict=True):
                if wanted.id != found.id:
                    break  # a near tie
                assert found.logprob == pytest.approx(wanted.logprob, abs=0.25)
                compared += 1
    assert compared > 200


def test_tree_sampling_follows_the_target_s_distribution(miniature, expected, device):
    """The top four tokens must be sampled as often as their reported probabilities predict."""
    prompt = expected["code"]["prompt_token_ids"]
    settings = {"temperature": 1.0, "top_k": 4, "top_logprobs": 4}
    with started(miniature / "target-autoround", device, drafter=drafter_of(miniature), max_num_seqs=4) as engine:
        replies = generate_together(
            engine, [request(prompt, 48, seed=seed, tree_rows=16, **settings) for seed in range(24)]
        )
    seen, wanted, variance = Counter(), torch.zeros(4), torch.zeros(4)
    for token in (token for reply in replies for token in reply.tokens):
        ids, logprobs = zip(*token.top, strict=True)
        chances = torch.tensor(logprobs).softmax(0)
        seen[ids.index(token.id)] += 1
        wanted += chances
        variance += chances * (1 - chances)
    assert sum(sum(reply.accepted) for reply in replies) > 200
    assert wanted[3] > 20
    for place in range(4):
        assert abs(seen[place] - wanted[place]) < 4 * variance[place].sqrt()


def test_trees_beat_chains_and_lookup_helps_when_text_is_copied(miniature, expected, device):
    spec = spec_of(miniature / "target-autoround", device, drafter=drafter_of(miniature, "drafter-speculators"))
    prompts = {name: expected[name]["prompt_token_ids"] for name in ("code", "repeat-past-window")}
    found = {}
    for drafting in ("chains", "trees", "trees_with_lookup"):
        with running(replace(spec, drafter=replace(spec.drafter, drafting=drafting))) as engine:
            for name, prompt in prompts.items():
                reply = generate(engine, prompt, 120, stop_tokens=MINIATURE_STOPS, tree_rows=16)
                found[name, drafting] = acceptance_length([reply])
    assert found["code", "trees"] > found["code", "chains"]
    assert found["repeat-past-window", "trees_with_lookup"] > 8 >= found["repeat-past-window", "trees"]


def test_the_assistant_s_beam_leaves_the_target_s_cache_right(miniature, expected, device):
    """The MTP drafter's beam search writes temporary entries to the target's KV cache, which must do no harm."""
    cases = {name: expected[name] for name in ("code", "count-past-window")}
    with started(miniature / "target-autoround", device, drafter=drafter_of(miniature, "drafter-assistant")) as engine:
        replies = generate_together(engine, case_requests(cases, tree_rows=4))
    for (name, case), reply in zip(cases.items(), replies, strict=True):
        assert_target_matches(reply, case["targets"]["target-autoround"], name)


def test_the_assistant_s_trees_beat_its_longest_chain_in_fewer_steps(miniature, expected, device):
    prompt = expected["code"]["prompt_token_ids"]
    requests = [request(prompt, 60, temperature=0.6, seed=seed, tree_rows=16) for seed in range(3)]
    spec = spec_of(
        miniature / "target-autoround", device, drafter=drafter_of(miniature, "drafter-assistant"), max_num_seqs=1
    )
    found = {}
    for drafting, depth in {"chains": 15, "trees": 7}.items():
        with running(replace(spec, drafter=replace(spec.drafter, drafting=drafting, depth=depth))) as engine:
            found[drafting] = acceptance_length(generate_together(engine, requests))
    assert found["trees"] > 1.15 * found["chains"]


def test_a_batch_drafts_shorter_blocks_and_accepts_as_much(miniature, expected, device):
    def ask():
        return request(expected["code"]["prompt_token_ids"], 40, tree_rows=4, trace_drafts=True)

    with started(miniature / "target-autoround", device, drafter=drafter_of(miniature)) as engine:
        [alone], paired = generate_together(engine, [ask()]), generate_together(engine, [ask(), ask()])
    assert {len(event.drafts) for event in alone.rounds} == {15}
    assert min(len(event.drafts) for event in paired[0].rounds) == 7
    assert acceptance_length(paired) > 0.9 * acceptance_length([alone])


def test_a_request_may_limit_its_drafts(miniature, expected, device):
    prompt = expected["count-past-window"]["prompt_token_ids"]
    with started(miniature / "target-autoround", device, drafter=drafter_of(miniature)) as engine:
        limited, free = generate_together(engine, [request(prompt, 60, tree_rows=8, max_drafts=n) for n in (2, 31)])
    assert limited.ids == free.ids
    assert max(event.drafted for event in limited.rounds) == 2 < max(event.drafted for event in free.rounds)


def test_synthetic_acceptance_sets_the_tokens_a_round(miniature, expected, device):
    drafter = drafter_of(miniature, rejection_sample_method="synthetic", synthetic_acceptance_length=3.5)
    with started(miniature / "target-autoround", device, drafter=drafter) as engine:
        reply = generate(engine, expected["code"]["prompt_token_ids"], 1 + 70)
    assert len(reply.rounds) == 20


def test_start_up_measures_the_same_acceptance_for_chains_and_trees(miniature, device):
    found = []
    for drafter in (miniature / "drafter-zlab", {"model": str(miniature / "drafter-zlab")}):
        with started(miniature / "target-autoround", device, drafter=drafter) as engine:
            found.append([(probe.embedding_scale, probe.acceptance_length) for probe in engine.probes])
    assert found[0] == found[1] != []


def test_predictable_text_is_drafted_even_where_each_verified_row_is_costly(miniature, expected, device):
    spec = spec_of(miniature / "target-autoround", device, drafter=drafter_of(miniature))
    with running(replace(spec, autotune=timed_as(lambda rows: 0.7 + 0.3 * rows))) as engine:
        replies = [generate(engine, expected["count-past-window"]["prompt_token_ids"], 100) for _ in range(3)]
    assert acceptance_length(replies) > 4


def test_rounds_are_queued_ahead_even_when_the_cache_is_full_of_prefixes(miniature, device):
    settings = {"enable_prefix_caching": True, "kv_cache_memory_bytes": 12 * 2**20, "max_model_len": 512}
    with started(miniature / "target-autoround", device, drafter=drafter_of(miniature), **settings) as engine:
        for first in range(10):
            before = engine.stats()
            generate(engine, range(200 + first, 300 + first), 100, max_drafts=0)
        after = engine.stats()
    assert after.rounds_ahead - before.rounds_ahead > 60


def test_requests_that_sit_rounds_out_get_their_own_answers(miniature, expected, device):
    """Fake timings make batches above eight very slow, so only eight of the eleven requests run in each round."""
    prompt = expected["count-past-window"]["prompt_token_ids"][-40:]
    settings = {"temperature": 0.7, "presence_penalty": 0.1, "max_drafts": 1}
    requests = [request(prompt, 70, seed=seed, **settings) for seed in range(11)]
    with started(miniature / "target-autoround", device) as engine:
        wanted = generate_together(engine, requests)
    spec = spec_of(miniature / "target-autoround", device, drafter=drafter_of(miniature))
    with running(replace(spec, autotune=timed_as(lambda rows: 1 if rows <= 8 else 9))) as engine:
        replies = generate_together(engine, requests)
        stats = engine.stats()
    assert [reply.exact for reply in replies] == [reply.exact for reply in wanted]
    assert stats.rounds_ahead > 0
    assert stats.rounds > 1.3 * max(len(reply.rounds) for reply in replies)
