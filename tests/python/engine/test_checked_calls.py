"""Tool-call grammars and thinking budgets are checked after sampling, and a rejected token is resampled with a mask."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest
from ampflash import _native
from ampflash.specs.grammar import CallRule, GrammarSpec, ReasoningRule
from driver import generate, generate_together, one_by_one, request, started
from llguidance import _lib
from miniature_cases import drafter_of

VOCABULARY, STOP, UNUSED = range(4096), 1, (4094, 4095)
SAMPLED = {"temperature": 1.0, "top_k": 8, "seed": 4}
SETTINGS = (
    {},
    SAMPLED,
    SAMPLED | {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
    SAMPLED | {"allowed_tokens": tuple(token for token in VOCABULARY if token % 11 != 5)},
)


class Calls:
    """A toy tool-call grammar. Tokens are of kind A or B, and a call is `opener` A{4,12} B A{0,6} `closer`."""

    def __init__(self, opener, closer):
        self.opener, self.closer = opener, closer
        self._kinds = ["b" if token % 7 == 0 else "a" for token in VOCABULARY]
        self._kinds[opener], self._kinds[closer], self._kinds[STOP] = "O", "C", "S"
        texts = [(b"\xff" if kind.isupper() else b"") + f"{kind}{n};".encode() for n, kind in enumerate(self._kinds)]
        lark = f"start: A{{4,12}} B A{{0,6}} <[{closer}]>\nA: /a[0-9]+;/\nB: /b[0-9]+;/"
        self.rule = CallRule(opener, (closer,), _native.Vocabulary(_lib.__file__, texts, [STOP]).compile(lark))
        self.spec = GrammarSpec(None, None, self.rule)

    def allowed(self, reply):
        """An independent reference: the tokens allowed after `reply`, or None outside a call."""
        outside = re.sub("O[ab]*C", "", "".join(self._kinds[token] for token in reply))
        if "O" not in outside:
            return None
        body = outside.partition("O")[2]
        kinds = {kind for kind in "abC" if re.fullmatch("a{0,12}|a{4,12}ba{0,6}C?", body + kind)}
        return tuple(token for token in VOCABULARY if self._kinds[token] in kinds)

    def assert_kept(self, reply):
        for length, token in enumerate(reply):
            assert token in (self.allowed(reply[:length]) or VOCABULARY)


def short_chains(miniature):
    return drafter_of(miniature, num_speculative_tokens=4)


@pytest.fixture(scope="module")
def prompt(expected):
    return expected["code"]["prompt_token_ids"]


@pytest.fixture(scope="module")
def plain(miniature, device):
    with started(miniature / "target-autoround", device) as engine:
        yield engine


@pytest.fixture(scope="module")
def chains(miniature, device):
    with started(miniature / "target-autoround", device, drafter=short_chains(miniature)) as engine:
        yield engine


@pytest.fixture(scope="module")
def calls():
    """Uses two very common tokens to open and close calls, so that the model often breaks the grammar."""
    return Calls(107, 180)


@pytest.fixture(scope="module")
def requests(prompt, calls):
    return [request(prompt, 50, grammar=calls.spec, **settings) for settings in SETTINGS]


@pytest.fixture(scope="module")
def stepwise(plain, requests):
    return one_by_one(plain, [replace(each, queue_ahead=False) for each in requests])


def test_a_greedy_token_is_the_likeliest_that_is_allowed(chains, prompt, calls):
    before = chains.stats().refused_tokens
    reply = generate(chains, prompt, 80, top_logprobs=20, grammar=calls.spec)
    calls.assert_kept(reply.ids)
    for length, token in enumerate(reply.tokens):
        allowed = calls.allowed(reply.ids[:length]) or VOCABULARY
        assert token.id == next((each for each, _ in token.top if each in allowed), token.id)
    refused = sum(token.id != token.top[0][0] for token in reply.tokens)
    assert chains.stats().refused_tokens - before == refused > 5
    assert all(event.tokens and event.accepted <= len(event.tokens) for event in reply.events)


def test_a_sampled_token_is_the_free_one_if_allowed_and_else_the_masked_one(miniature, device, prompt, calls, chains):
    """The reference generates one token a request, without a grammar. It may differ where two logits nearly tie."""
    settings = {"temperature": 8.0, "top_k": 4, "seed": 4, "logit_bias": ((calls.opener, 6.0),)}
    reply, outcomes = generate(chains, prompt, 120, grammar=calls.spec, **settings).ids, Counter()
    with started(miniature / "target-autoround", device, enable_prefix_caching=True) as engine:
        for length, token in enumerate(reply):
            allowed = calls.allowed(reply[:length])
            free, masked = (
                generate(engine, prompt + reply[:length], 1, allowed_tokens=tokens, **settings).ids[0]
                for tokens in (None, allowed)
            )
            stands = allowed is None or free in allowed
            outcomes["wrong"] += token != (free if stands else masked)
            outcomes["free" if stands else "masked"] += free != masked
    assert outcomes["wrong"] <= 3
    assert min(outcomes["free"], outcomes["masked"]) > 3, "either sample alone would pass"


@pytest.mark.parametrize("drafter", ["none", "chains", "lookup"])
def test_the_reply_is_the_same_with_any_drafter_and_company(miniature, device, requests, stepwise, drafter):
    lookup = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
    drafter = {"none": None, "chains": short_chains(miniature), "lookup": lookup}[drafter]
    masked = replace(requests[0], max_tokens=20, stop_tokens=(STOP,))
    masked = replace(masked, grammar=GrammarSpec(requests[0].grammar.calls.body, None))
    with started(miniature / "target-autoround", device, drafter=drafter) as engine:
        *together, _, _ = generate_together(engine, [*requests, masked, replace(requests[1], grammar=None)])
        alone = generate_together(engine, requests[:1])
        assert engine.stats().rounds_ahead > 0
    assert [reply.exact for reply in together + alone] == [reply.exact for reply in stepwise + stepwise[:1]]


def test_two_ranks_agree_with_and_without_drafts(miniature, device, requests, calls):
    with started(miniature / "target-autoround", device, drafter=short_chains(miniature), ranks=2) as engine:
        drafted, undrafted = generate_together(engine, [requests[0], replace(requests[0], max_drafts=0)])
    calls.assert_kept(drafted.ids)
    assert drafted.exact == undrafted.exact


def test_a_rule_that_refuses_nothing_changes_nothing(chains, prompt):
    thinking = ReasoningRule(opener=UNUSED[0], closer=UNUSED[1], gap=None, exits=(), already_open=True, budget=500)
    before = chains.stats()
    checked = generate(chains, prompt, 80, grammar=GrammarSpec(None, thinking, Calls(4092, 4093).rule))
    assert chains.stats().rounds_ahead > before.rounds_ahead
    free = generate(chains, prompt, 80)
    assert (checked.exact, checked.accepted) == (free.exact, free.accepted)


@pytest.mark.parametrize("drafting", [{"max_drafts": 31}, {"tree_rows": 16}], ids=["chains", "trees"])
def test_drafts_and_later_turns_see_nothing_of_dropped_tokens(miniature, device, prompt, calls, drafting):
    """A token that the grammar rejected must leave no trace in the target's or the drafter's KV cache."""
    drafter = drafter_of(miniature) if "tree_rows" in drafting else drafter_of(miniature, num_speculative_tokens=15)
    with started(miniature / "target-autoround", device, drafter=drafter, enable_prefix_caching=True) as engine:
        reply = generate(engine, prompt, 90, grammar=calls.spec, **drafting)
        assert engine.stats().refused_tokens > 5
        calls.assert_kept(reply.ids)
        settings = {"top_logprobs": 1, "trace_drafts": True, "allowed_tokens": (204,), **drafting}
        reused, afresh = (generate(engine, prompt + reply.ids, 4, cache_salt=salt, **settings) for salt in ("", "x"))
    assert (reused.events[0].cached_tokens, afresh.events[0].cached_tokens) == (len(prompt) + 89, 0)
    assert [each.top[0][1] for each in reused.tokens] == pytest.approx([t.top[0][1] for t in afresh.tokens], abs=0.1)
    reused_drafts, afresh_drafts = ([draft.top[0][1] for draft in each.rounds[0].drafts] for each in (reused, afresh))
    assert reused_drafts == pytest.approx(afresh_drafts, abs=0.25)


@pytest.mark.parametrize("budget", [0, 1, 17])
def test_a_budget_closes_the_reasoning_and_drafting_goes_on(chains, expected, budget):
    prompt = expected["repeat-past-window"]["prompt_token_ids"]
    free = generate(chains, prompt, 60)
    rule = ReasoningRule(opener=UNUSED[0], closer=UNUSED[1], gap=None, exits=(), already_open=True, budget=budget)
    reply = generate(chains, prompt, 60, grammar=GrammarSpec(None, rule))
    assert reply.ids[: budget + 1] == [*free.ids[:budget], UNUSED[1]]
    assert UNUSED[1] not in reply.ids[budget + 1 :]
    rest = generate(chains, prompt + reply.ids[: budget + 1], 59 - budget)
    ends = [sum(len(event.tokens) for event in reply.events[: index + 1]) for index in range(len(reply.events))]
    assert sum(end > budget + 2 for end in ends) <= len(rest.rounds) + 1


def test_a_call_ends_the_reasoning_and_its_budget(chains, prompt, calls, stepwise):
    opened = stepwise[0].ids.index(calls.opener)
    rule = ReasoningRule(
        opener=UNUSED[0], closer=UNUSED[1], gap=None, exits=(calls.opener,), already_open=True, budget=opened + 2
    )
    assert generate(chains, prompt, 50, grammar=GrammarSpec(None, rule, calls.rule)).exact == stepwise[0].exact


def test_a_stop_token_ends_a_call_unless_min_tokens_holds_it_back(chains, prompt, calls):
    greedy = generate(chains, prompt, 30, top_logprobs=1, grammar=calls.spec)
    place, stop = next(
        (place, token.top[0][0])
        for place, token in enumerate(greedy.tokens)
        if token.top[0][0] not in (*greedy.ids[: place + 1], calls.opener, calls.closer)
    )
    settings = {"grammar": calls.spec, "stop_tokens": (stop,), "top_logprobs": 1}
    stopped = generate(chains, prompt, 30, **settings)
    assert (stopped.ids, stopped.finish) == ([*greedy.ids[:place], stop], "stop")
    for least in (place + 1, place + 3, 25):
        drafted, undrafted = (generate(chains, prompt, 30, min_tokens=least, max_drafts=n, **settings) for n in (31, 0))
        assert stop not in drafted.ids[:least]
        assert drafted.exact == undrafted.exact


def test_a_call_that_no_allowed_token_continues_fails_its_request(chains, prompt, calls):
    reply = generate(chains, prompt, 9, grammar=calls.spec, allowed_tokens=(calls.opener,))
    assert (reply.ids, reply.finish, reply.events[-1].internal) == ([calls.opener], "error", False)
    assert "no token to choose" in reply.events[-1].error


@pytest.mark.parametrize("swap_space", [0, 1])
def test_preemption_keeps_calls_to_their_grammar(miniature, expected, device, calls, swap_space):
    prompt = expected["count-short"]["prompt_token_ids"]
    options = {"max_model_len": 1024, "kv_cache_memory_bytes": 13 << 20, "swap_space": swap_space}
    long = request(prompt, 1000, grammar=calls.spec, logit_bias=((calls.opener, 5.0),), **SAMPLED)
    with started(miniature / "target-autoround", device, **options) as engine:
        first, second = generate_together(engine, [long] * 2)
        assert engine.stats().preemptions > 0
    calls.assert_kept(second.ids)
    if swap_space:  # without swap, the preempted request is recomputed and may round differently
        assert second.exact == first.exact


def test_masks_checks_and_retreats_agree_with_the_reference(calls):
    choose, grammar, reply = random.Random(0), _native.read_grammar(calls.spec), []
    for _ in range(600):
        allowed = calls.allowed(reply) or VOCABULARY
        assert int.from_bytes(grammar.mask(len(VOCABULARY)), "little") == sum(1 << token for token in allowed)
        tokens = [calls.opener, calls.closer, *choose.sample(VOCABULARY[2:], 3), choose.choice(allowed)]
        assert [grammar.allows(token) for token in tokens] == [token in allowed for token in tokens]
        if reply and choose.random() < 0.3:
            grammar.retreat()
            reply.pop()
        else:
            reply.append(choose.choice([token for token in tokens if token in allowed]))
            grammar.advance(reply[-1])
    assert reply.count(calls.closer) > 5


def test_a_grammar_too_costly_for_its_drafts_gives_the_same_reply(chains, expected):
    """With 900-byte tokens, computing the grammar's masks exceeds the time limit, so drafts get dropped."""
    choose, prompt = random.Random(0), expected["count-short"]["prompt_token_ids"]
    texts = [b"\xff" if token == STOP else bytes(choose.choices(b"abcdefgh", k=900)) for token in VOCABULARY]
    endless = _native.Vocabulary(_lib.__file__, texts, [STOP]).compile("start: /[a-h]*a[a-h]{5}x/")
    drafted, undrafted = (
        generate(chains, prompt, 12, grammar=GrammarSpec(endless, None), max_drafts=n) for n in (4, 0)
    )
    assert drafted.exact == undrafted.exact
    assert drafted.ids == generate(chains, prompt, 12).ids
