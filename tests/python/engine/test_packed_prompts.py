"""Tests several prompts in one prefill step, and tensor-parallel sampling, against the reference outputs."""

import pytest
from driver import MINIATURE_STOPS, generate_together, one_by_one, request, started


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_burst_of_prompts_gets_the_reference_answers(miniature, expected, device, ranks):
    cases = [case for case in expected.values() if len(case["prompt_token_ids"]) < 200]
    requests = [request(case["prompt_token_ids"], 6, stop_tokens=MINIATURE_STOPS, top_logprobs=1) for case in cases]
    with started(miniature / "target-autoround", device, ranks=ranks, enable_prefix_caching=True) as engine:
        replies = generate_together(engine, requests)
    assert len(cases) > 4
    for case, reply in zip(cases, replies, strict=True):
        wanted = case["targets"]["target-autoround"]
        assert reply.ids == wanted["token_ids"][:6]
        assert reply.tokens[0].logprob == pytest.approx(wanted["top_logprobs"][0]["logprobs"][0], abs=0.25)


def test_a_request_that_needs_all_logits_changes_no_bit_of_the_others(miniature, expected, device):
    prompt = expected["code"]["prompt_token_ids"]
    samplers = [{}, {"temperature": 1.5}, {"temperature": 1.5, "top_k": 64, "top_p": 0.95, "presence_penalty": 0.5}]
    requests = [request(prompt, 24, seed=3, **sampler) for sampler in samplers]
    requests.append(request(prompt, 12, seed=3, temperature=1.5, top_p=0.9))
    with started(miniature / "target-autoround", device, ranks=2) as engine:
        alone = one_by_one(engine, requests)
        together = generate_together(engine, requests)
    assert [reply.exact for reply in together] == [reply.exact for reply in alone]
