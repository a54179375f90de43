"""Compares the engine on tests/miniature, a tiny trained Gemma-4, with reference outputs from upstream code."""

from dataclasses import replace

import pytest
from driver import MINIATURE_STOPS, generate, generate_together, request, running, spec_of, started
from miniature_cases import (
    DRAFT_LOGIT_TOLERANCE,
    LOGPROB_TOLERANCE,
    acceptance_length,
    assert_target_matches,
    assert_top_matches,
)

CLEAR_MARGIN = 1.0


def run_cases(engine, expected):
    settings = {"stop_tokens": MINIATURE_STOPS, "top_logprobs": 20, "trace_drafts": True}
    return {
        name: generate(engine, case["prompt_token_ids"], case["max_tokens"], **settings)
        for name, case in expected.items()
    }


@pytest.mark.parametrize("target", ["target-autoround", "target-compressed"])
def test_targets_without_a_drafter(miniature, expected, device, target):
    with started(miniature / target, device) as engine:
        for name, reply in run_cases(engine, expected).items():
            assert_target_matches(reply, expected[name]["targets"][target], name)
            assert not any(event.drafted for event in reply.events)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("drafter", ["drafter-zlab", "drafter-speculators"])
@pytest.mark.parametrize("target", ["target-autoround", "target-compressed"])
def test_targets_with_drafters(miniature, expected, device, target, drafter, ranks):
    with started(miniature / target, device, ranks=ranks, drafter=miniature / drafter) as engine:
        replies = run_cases(engine, expected)
        assert engine.stats().rounds_ahead > engine.stats().rounds / 2, "traced rounds are queued ahead like any other"

    for name, reply in replies.items():
        assert_target_matches(reply, expected[name]["targets"][target], name)
        assert {event.drafted for event in reply.rounds} == {expected[name]["drafters"][drafter]["drafts_per_round"]}

    wanted_tokens = sum(len(case["targets"]["target-autoround"]["token_ids"]) - 1 for case in expected.values())
    wanted_rounds = sum(len(case["drafters"][drafter]["accepted"]) for case in expected.values())
    assert acceptance_length(replies.values()) == pytest.approx(wanted_tokens / wanted_rounds, rel=0.05)

    if target != "target-autoround":
        return  # reference drafts exist only for target-autoround
    for name, reply in replies.items():
        wanted = expected[name]["drafters"][drafter]
        first = wanted["first_round"]
        for draft, ids, logits in zip(reply.rounds[0].drafts, first["top_ids"], first["top_logits"], strict=True):
            assert draft.id == draft.top[0][0]
            assert_top_matches(draft.top, ids, logits, DRAFT_LOGIT_TOLERANCE)
        if wanted["min_margin"] > CLEAR_MARGIN:
            assert reply.accepted == wanted["accepted"], name


@pytest.mark.parametrize("ranks", [1, 2])
def test_prompts_that_share_a_prefill_step_get_the_reference_answers(miniature, expected, device, ranks):
    cases = [case for case in expected.values() if len(case["prompt_token_ids"]) < 200]
    requests = [request(case["prompt_token_ids"], 6, stop_tokens=MINIATURE_STOPS, top_logprobs=1) for case in cases]
    with started(miniature / "target-autoround", device, ranks=ranks, enable_prefix_caching=True) as engine:
        replies = generate_together(engine, requests)
    assert len(cases) > 4
    for case, reply in zip(cases, replies, strict=True):
        wanted = case["targets"]["target-autoround"]
        assert reply.ids == wanted["token_ids"][:6]
        assert reply.tokens[0].logprob == pytest.approx(wanted["top_logprobs"][0]["logprobs"][0], abs=LOGPROB_TOLERANCE)


def test_four_ranks_share_two_kv_heads(miniature, expected, device):
    case = expected["count-past-window"]
    with started(miniature / "target-autoround", device, ranks=4, drafter=miniature / "drafter-speculators") as engine:
        reply = generate(engine, case["prompt_token_ids"], 512, stop_tokens=MINIATURE_STOPS, top_logprobs=20)
    assert_target_matches(reply, case["targets"]["target-autoround"], case["name"])
    assert reply.accepted == case["drafters"]["drafter-speculators"]["accepted"]


@pytest.mark.parametrize("candidates", [(16.0, 1.0), (1.0, 16.0)])
def test_the_probe_finds_the_scale_that_the_drafter_was_trained_with(miniature, device, candidates):
    spec = spec_of(miniature / "target-autoround", device, drafter=miniature / "drafter-zlab")
    with running(replace(spec, drafter=replace(spec.drafter, embedding_scales=candidates))) as engine:
        chosen, other = engine.probes
        assert (chosen.embedding_scale, other.embedding_scale) == (16.0, 1.0)
        assert chosen.acceptance_length > other.acceptance_length
        assert engine.stats().rounds == 0
