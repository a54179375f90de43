"""Penalties and biases, against vLLM's formulas on the logprobs that the engine reports."""

from collections import Counter

import pytest
from driver import generate, generate_together, request, started

RULES = (
    {"presence_penalty": 1.5, "frequency_penalty": 0.4},
    {"repetition_penalty": 1.3},
    {"frequency_penalty": -0.3, "logit_bias": ((300, 4.0), (7, -100.0)), "min_tokens": 9, "stop_tokens": (1,)},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "temperature": 0.8, "seed": 5},
)


def test_additive_penalties_pick_the_best_of_what_they_leave(miniature, expected, device):
    with started(miniature / "target-autoround", device, drafter=miniature / "drafter-zlab") as engine:
        prompt = expected["code"]["prompt_token_ids"]
        plain = generate(engine, prompt, 80)
        reply = generate(engine, prompt, 80, top_logprobs=20, **RULES[0])
    assert reply.ids != plain.ids
    assert sum(reply.accepted) > 0
    counts = Counter()
    for token in reply.tokens:
        scores = {each: logprob - 1.5 * (counts[each] > 0) - 0.4 * counts[each] for each, logprob in token.top}
        assert token.id == max(scores, key=scores.get)
        assert token.logprob == pytest.approx(dict(token.top)[token.id], abs=1e-4)
        counts[token.id] += 1


def test_drafts_and_rounds_queued_ahead_are_penalised_as_plain_tokens_are(miniature, expected, device):
    prompt = expected["code"]["prompt_token_ids"]
    with started(miniature / "target-autoround", device, drafter=miniature / "drafter-zlab") as engine:
        stepwise = [generate(engine, prompt, 70, max_drafts=0, queue_ahead=False, **rules) for rules in RULES]
        together = generate_together(engine, [request(prompt, 70, **rules) for rules in RULES])
    assert [reply.exact for reply in together] == [reply.exact for reply in stepwise]
    assert len({tuple(reply.ids) for reply in together}) == len(RULES)


def test_a_bias_can_force_a_token_and_repetition_counts_the_prompt(miniature, expected, device):
    prompt = expected["repeat-past-window"]["prompt_token_ids"]
    with started(miniature / "target-autoround", device) as engine:
        assert generate(engine, prompt, 3, logit_bias=((1234, 100.0),)).ids == [1234] * 3
        assert set(generate(engine, prompt, 12).ids[1:]) <= set(prompt)
        assert set(generate(engine, prompt, 12, repetition_penalty=100.0).ids).isdisjoint(prompt)
