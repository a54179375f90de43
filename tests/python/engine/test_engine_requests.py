"""Tests length limits, token masks, cancellation and a full KV cache, directly on the C++ engine."""

import math
import time
from dataclasses import replace

import pytest
from ampflash import _native
from driver import MINIATURE_STOPS, generate, generate_together, one_by_one, request, started
from miniature_cases import LOGPROB_TOLERANCE, drafter_of
from random_models import plain, random_prompt, save


@pytest.fixture(scope="module")
def engine(miniature, device):
    drafter = miniature / "drafter-speculators"
    with started(miniature / "target-autoround", device, drafter=drafter, max_model_len=400) as running:
        yield running


@pytest.fixture(scope="module")
def counting(expected):
    case = expected["count-short"]
    return case["prompt_token_ids"], case["targets"]["target-autoround"]["token_ids"]


def test_limits_and_stops_cut_inside_an_accepted_block(engine, counting):
    prompt, answer = counting
    for length in range(1, 12):
        reply = generate(engine, prompt, length)
        assert (reply.ids, reply.finish) == (answer[:length], "length")
    reply = generate(engine, prompt, 100, stop_tokens=(answer[6],))
    assert (reply.ids, reply.finish) == (answer[:7], "stop")


def test_the_end_of_the_context_ends_the_reply(engine):
    reply = generate(engine, [2] + [204] * 389, 2**31 - 1)
    assert (len(reply.ids), reply.finish) == (10, "length")


def test_min_tokens_masks_stops_row_by_row(engine, counting):
    prompt, answer = counting
    assert generate(engine, prompt, 60, stop_tokens=MINIATURE_STOPS, min_tokens=len(answer) - 1).ids == answer
    longer = generate(engine, prompt, 60, stop_tokens=MINIATURE_STOPS, min_tokens=len(answer), top_logprobs=4)
    assert longer.ids[: len(answer) - 1] == answer[:-1]
    instead = longer.tokens[len(answer) - 1]
    assert instead.top[0][0] == answer[-1]
    assert (instead.id, instead.logprob) == next(each for each in instead.top if each[0] not in MINIATURE_STOPS)


def test_requests_in_one_round_keep_their_own_masks(engine, counting):
    prompt, answer = counting
    masks = [(300, 301, 4095), None, (0,)]
    requests = [request(prompt, 20, allowed_tokens=mask, temperature=0.1) for mask in masks]
    replies = generate_together(engine, requests)
    assert set(replies[0].ids) <= {300, 301, 4095}
    assert replies[1].ids == answer[:20]
    assert replies[2].ids == [0] * 20


def test_on_two_ranks_a_request_that_needs_all_logits_changes_no_bit_of_the_others(miniature, expected, device):
    prompt = expected["code"]["prompt_token_ids"]
    samplers = [{}, {"temperature": 1.5}, {"temperature": 1.5, "top_k": 64, "top_p": 0.95, "presence_penalty": 0.5}]
    requests = [request(prompt, 24, seed=3, **sampler) for sampler in samplers]
    requests.append(request(prompt, 12, seed=3, temperature=1.5, top_p=0.9))
    with started(miniature / "target-autoround", device, ranks=2) as engine:
        alone = one_by_one(engine, requests)
        together = generate_together(engine, requests)
    assert [reply.exact for reply in together] == [reply.exact for reply in alone]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt": ()}, "empty"),
        ({"prompt": (2,) * 400}, "maximum context length is 400 tokens"),
        ({"prompt": (4096,)}, "4096"),
        ({"prompt": (2**40,)}, "prompt"),
        ({"stop_tokens": (-1,)}, "-1"),
        ({"allowed_tokens": ()}, "no token"),
        ({"allowed_tokens": (1,), "stop_tokens": (1,), "min_tokens": 1}, "no token"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": ((4096, 1.0),)}, "logit_bias"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"repetition_penalty": 0.0}, "repetition_penalty"),
    ],
)
def test_a_bad_request_fails_alone(engine, counting, changes, message):
    prompt, answer = counting
    with pytest.raises(_native.InvalidRequest, match=message):
        engine.submit(replace(request(prompt, 5), **changes))
    assert generate(engine, prompt, 2).ids == answer[:2]


def test_cancelling_frees_everything(engine, counting):
    for id_ in range(3):
        engine.submit(replace(request(counting[0], 370), id=id_))
    assert engine.drain(60)
    for id_ in range(4):
        engine.cancel(id_)
    while (stats := engine.stats()).running + stats.waiting:
        time.sleep(0.01)
    assert stats.cache_usage == 0
    assert not any(event.finish for event in engine.drain(0))


def test_without_host_memory_a_preempted_request_is_computed_again(miniature, expected, device):
    """Every token is forced, so only the logprobs show whether the KV cache was rebuilt correctly."""
    counting = request(expected["count-short"]["prompt_token_ids"], 860, allowed_tokens=(204,), top_logprobs=3)
    options = {"max_model_len": 1024, "kv_cache_memory_bytes": 11 << 20, "swap_space": 0}
    with started(miniature / "target-autoround", device, **options) as engine:
        assert engine.plan.concurrency < 2
        first, second = generate_together(engine, [counting] * 2)
        stats = engine.stats()
    assert [token.logprob for token in second.tokens] == pytest.approx(
        [token.logprob for token in first.tokens], abs=LOGPROB_TOLERANCE
    )
    # The forced token is nearly certain, so its rivals show a fault sooner.
    first_top, second_top = ([logprob for _, logprob in reply.tokens[-1].top] for reply in (first, second))
    assert second_top == pytest.approx(first_top, abs=LOGPROB_TOLERANCE)
    assert stats.preemptions > 0
    assert stats.prefill_tokens > 500
    assert stats.cache_usage == 0


def test_the_advertised_context_can_be_filled(miniature, device):
    options = {"drafter": drafter_of(miniature), "kv_cache_memory_bytes": 12 << 20}
    with started(miniature / "target-autoround", device, **options) as engine:
        length = engine.plan.max_model_len
        assert 500 < length < 4096
        assert len(generate(engine, [204] * (length - 40), 100).ids) == 40


def test_logits_that_are_not_finite_fail_their_own_request_alone(tmp_path, device):
    model, damaged = plain("llama"), 3
    model.model.embed_tokens.weight.data[damaged] = math.nan
    prompt, allowed = random_prompt(200), tuple(range(5, 1000))
    with started(save(model, tmp_path), device, enable_prefix_caching=True) as engine:
        alone = generate(engine, prompt[:20], 60, allowed_tokens=allowed)
        in_prompt, in_reply, beside = generate_together(
            engine,
            [
                request([*prompt[:100], damaged, *prompt[100:]], 5),
                request(prompt[::-1], 5, allowed_tokens=(damaged,)),
                request(prompt[:20], 60, allowed_tokens=allowed),
            ],
        )
        for reply, ids in ((in_prompt, []), (in_reply, [damaged])):
            assert (reply.ids, reply.finish, reply.events[-1].internal) == (ids, "error", True)
            assert "not finite" in reply.events[-1].error
        assert beside.exact == alone.exact
        # A failed request's prefix is not cached, and the NaNs in its freed KV blocks do not affect later requests.
        assert generate(engine, [*prompt[:100], damaged, *prompt[100:]], 5).events[-1].cached_tokens == 0
        assert generate(engine, prompt[:20], 60, allowed_tokens=allowed).exact == alone.exact
