"""The miniature's drafters, and comparisons with the reference outputs in tests/miniature/expected.json."""

import pytest
from driver import MINIATURE_STOPS, generate_together, request

# What bf16 rounding alone may change; see tests/miniature/README.md.
LOGPROB_TOLERANCE = 0.25
DRAFT_LOGIT_TOLERANCE = 0.52

TEXT_CASES = ["count-short", "repeat-multibyte", "recall-500", "add-thinking", "tool-call"]
# With at most two requests, the engine always drafts full chains. With more, that depends on timings taken at start-up.
ALWAYS_DRAFTS = {"max_num_seqs": 2}


def drafter_of(miniature, name="drafter-zlab", **settings):
    """A speculative config. Giving z-lab's embedding scale saves start-up from measuring it."""
    return {"model": str(miniature / name)} | ({"embedding_scale": 16} if name == "drafter-zlab" else {}) | settings


def full_chains(miniature, name="drafter-zlab"):
    return drafter_of(miniature, name, num_speculative_tokens=31)


def answers(engine, expected, names, **sampler):
    cases = (expected[name] for name in names)
    requests = [request(case["prompt_token_ids"], 40, stop_tokens=MINIATURE_STOPS, **sampler) for case in cases]
    return generate_together(engine, requests)


def assert_top_matches(found, ids, values, tolerance):
    """Compares two lists of top logprobs, allowing tokens with nearly equal values to swap places."""
    by_token = dict(found)
    for place, (token, value) in enumerate(zip(ids, values, strict=True)):
        assert found[place][1] == pytest.approx(value, abs=tolerance)
        if token in by_token:
            assert by_token[token] == pytest.approx(value, abs=tolerance)
        else:
            assert value <= found[-1][1] + tolerance


def assert_target_matches(reply, wanted, name):
    assert reply.ids == wanted["token_ids"], name
    assert reply.finish == ("length" if wanted["finish_reason"] == "length" else "stop")
    for token, top in zip(reply.tokens, wanted["top_logprobs"], strict=False):
        assert token.logprob == pytest.approx(top["logprobs"][0], abs=LOGPROB_TOLERANCE)
        assert_top_matches(token.top, top["ids"], top["logprobs"], LOGPROB_TOLERANCE)


def acceptance_length(replies):
    return sum(len(reply.ids) - 1 for reply in replies) / sum(len(reply.rounds) for reply in replies)
