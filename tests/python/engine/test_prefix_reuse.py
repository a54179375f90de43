"""A KV cache that is reused as a prefix, or swapped to the host and back, gives the same results as a cold run."""

import pytest
from driver import MINIATURE_STOPS, generate, generate_together, request, started
from miniature_cases import DRAFT_LOGIT_TOLERANCE, LOGPROB_TOLERANCE

MIB = 1 << 20
ZLAB = {"model": "drafter-zlab", "embedding_scale": 16, "num_speculative_tokens": 15}
SPECULATORS = {"model": "drafter-speculators", "num_speculative_tokens": 7}
SETUPS = {
    "plain": {},
    "zlab": {"drafter": ZLAB},
    "zlab-fp8-2-ranks": {"drafter": ZLAB, "kv_cache_dtype": "fp8", "ranks": 2},
    "speculators-int8": {"drafter": SPECULATORS, "kv_cache_dtype": "int8_per_token_head"},
    "zlab-int4-2-ranks": {"drafter": ZLAB, "kv_cache_dtype": "int4_per_token_head", "ranks": 2},
}


@pytest.fixture
def start(miniature, device):
    def with_options(drafter=None, **options):
        drafter = drafter and drafter | {"model": str(miniature / drafter["model"])}
        options.setdefault("enable_prefix_caching", True)
        return started(miniature / "target-autoround", device, drafter=drafter, **options)

    return with_options


def answer(engine, prompt, **settings):
    return generate(engine, prompt, 16, stop_tokens=MINIATURE_STOPS, trace_drafts=True, **settings)


def cached(reply):
    return reply.events[0].cached_tokens


def logprobs(reply):
    return [token.logprob for token in reply.tokens]


def assert_same(reply, cold):
    assert (reply.ids, reply.accepted) == (cold.ids, cold.accepted)
    assert logprobs(reply) == pytest.approx(logprobs(cold), abs=LOGPROB_TOLERANCE)
    # Acceptance alone can miss a fault in the drafter's cache.
    drafted, cold_drafted = ([draft.top[0][1] for draft in each.rounds[0].drafts[:4]] for each in (reply, cold))
    assert drafted == pytest.approx(cold_drafted, abs=DRAFT_LOGIT_TOLERANCE)


@pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)
def test_a_prefix_that_went_to_the_host_gives_the_cold_answer(start, expected, options):
    # The fact to recall is at the prompt's start, several sliding windows before the end of the reused prefix.
    prompt = expected["recall-500"]["prompt_token_ids"]
    with start(max_model_len=640, max_num_seqs=1, **options) as engine:
        assert engine.plan.concurrency <= 2
        cold = answer(engine, prompt, cache_salt="cold")
        generate(engine, prompt[:405] + [204] * 200, 1, resume_points=(405,))
        for token in (300, 301):
            generate(engine, [token] * 630, 1)
        before = engine.stats().prefill_tokens
        warm = answer(engine, prompt)
        stats = engine.stats()
    assert (cached(cold), cached(warm), stats.prefill_tokens - before) == (0, 405, len(prompt) - 405)
    assert cold.ids == expected["recall-500"]["targets"]["target-autoround"]["token_ids"]
    assert_same(warm, cold)
    assert stats.cache_usage == 0


def test_a_reply_that_stopped_inside_a_block_is_reused_to_its_end(start, expected):
    case = expected["count-past-window"]
    prompt, numbers = case["prompt_token_ids"], case["targets"]["target-autoround"]["token_ids"]
    with start(drafter=ZLAB) as engine:
        assert generate(engine, prompt, 163).ids == numbers[:163]
        warm = answer(engine, prompt + numbers[:166])
        assert_same(warm, answer(engine, prompt + numbers[:166], cache_salt="cold"))
    assert cached(warm) == len(prompt) + 162


def test_a_reply_drafted_by_trees_is_reused_as_if_it_had_been_prefilled(start, expected):
    prompt = expected["code"]["prompt_token_ids"]
    with start(drafter={"model": "drafter-zlab", "embedding_scale": 16}) as engine:
        # Sampling often accepts a side branch of the draft tree, whose KV cache entries must then be moved.
        prompt = prompt + generate(engine, prompt, 80, temperature=0.9, seed=1, tree_rows=16).ids
        warm, cold = (generate(engine, prompt, 1, top_logprobs=3, cache_salt=salt) for salt in ("", "cold"))
    assert cached(warm) == len(prompt) - 1
    warm_top, cold_top = ([logprob for _, logprob in reply.tokens[0].top] for reply in (warm, cold))
    assert warm_top == pytest.approx(cold_top, abs=LOGPROB_TOLERANCE)


def test_a_turn_that_drops_long_reasoning_restarts_at_the_first_changed_token(start, expected):
    """The second prompt parts from the first request more than a sliding window (128 tokens) before its end."""
    prompt = expected["recall-500"]["prompt_token_ids"]
    with start(drafter=SPECULATORS) as engine:
        generate(engine, [*prompt[:-4], 204, 204, 204, 204], 300, allowed_tokens=(204,))
        warm = answer(engine, prompt)
        assert_same(warm, answer(engine, prompt, cache_salt="cold"))
    assert cached(warm) == len(prompt) - 4


def test_a_request_of_the_full_length_reuses_its_prefix_with_no_host_memory(start):
    with start(kv_cache_memory_bytes=10 * MIB, swap_space=0) as engine:
        prompt = [204] * (engine.plan.max_model_len - 2)
        first, second = (generate(engine, prompt, 2) for _ in range(2))
    assert (cached(second), second.ids) == (len(prompt) - 1, first.ids)


def test_reuse_can_be_turned_off(start, expected):
    prompt = expected["tool-call"]["prompt_token_ids"]
    with start(enable_prefix_caching=False) as engine:
        first, second = (answer(engine, prompt) for _ in range(2))
    assert (cached(second), second.exact) == (0, first.exact)


def test_chunks_longer_than_the_window_give_what_short_ones_give(start, expected):
    replies = []
    for chunk in (100, 2048):  # only the long chunk uses temporary KV pages
        with start(drafter=ZLAB, max_num_batched_tokens=chunk) as engine:
            replies.append(answer(engine, expected["recall-500"]["prompt_token_ids"]))
    assert_same(*replies)


def test_preempting_to_the_host_changes_no_bit_and_repeats_no_work(start, expected):
    prompt = expected["count-short"]["prompt_token_ids"]
    counting = request(prompt, 1000, allowed_tokens=(204,))
    with start(max_model_len=1024, kv_cache_memory_bytes=13 * MIB, enable_prefix_caching=False) as engine:
        first, second = generate_together(engine, [counting] * 2)
        stats = engine.stats()
    assert stats.preemptions > 0
    assert stats.prefill_tokens == 2 * len(prompt)
    assert second.exact == first.exact


@pytest.mark.parametrize("swap_space", [0, 4])
def test_each_of_32_requests_on_a_cache_too_small_for_them_gets_its_solo_answer(start, expected, swap_space):
    cases = [case for name, case in expected.items() if name.startswith(("add", "tool", "json", "count-short"))]
    cases = (cases * 32)[:32]
    with start(drafter=SPECULATORS, max_model_len=300, kv_cache_memory_bytes=12 * MIB, swap_space=swap_space) as engine:
        assert engine.plan.concurrency < 4
        requests = [request(case["prompt_token_ids"], 64, stop_tokens=MINIATURE_STOPS) for case in cases]
        replies = generate_together(engine, requests)
        assert engine.stats().cache_usage == 0
    assert [reply.ids for reply in replies] == [case["targets"]["target-autoround"]["token_ids"] for case in cases]
    assert any(cached(reply) for reply in replies) or swap_space == 0
