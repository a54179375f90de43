"""Models with experts, against transformers."""

import pytest
from driver import generate, generate_together, one_by_one, request, started
from expert_models import assert_as_close_as_bf16_off_ties, gemma_with_experts, qwen_with_experts
from random_models import random_prompt, save

MODELS = {"gemma4": gemma_with_experts, "qwen3_5_moe": qwen_with_experts}


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    model = MODELS[request.param]()
    return model, save(model, tmp_path_factory.mktemp("experts"))


# On two ranks, a chunk of 256 tokens or more is split into micro-batches.
@pytest.mark.parametrize(("ranks", "chunk", "length"), [(1, 2048, 150), (2, 2048, 270), (2, 37, 60)])
def test_logprobs_match_transformers(saved, device, ranks, chunk, length):
    model, folder = saved
    prompt = random_prompt(length)
    with started(folder, device, ranks=ranks, max_num_batched_tokens=chunk) as engine:
        assert_as_close_as_bf16_off_ties(model, prompt, generate(engine, prompt, 24, top_logprobs=20))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reply_is_the_same_beside_drafts_and_other_requests(saved, device, ranks):
    """Lookup drafts vary in length, so many rounds have unused rows."""
    _, folder = saved
    prompts = [random_prompt(6, seed=seed) * 3 for seed in range(3)]
    requests = [
        request(prompt, 16, allowed_tokens=tuple(sorted({*prompt[:3]})), cache_salt=str(prompt)) for prompt in prompts
    ]
    with started(folder, device, ranks=ranks) as engine:
        alone = [reply.exact for reply in one_by_one(engine, requests)]
    lookup = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 1}
    with started(folder, device, ranks=ranks, drafter=lookup) as engine:
        replies = generate_together(engine, requests)
    assert [reply.exact for reply in replies] == alone
    assert any(any(reply.accepted) for reply in replies)
