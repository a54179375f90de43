"""Measures the accuracy lost to each lower-precision option, on the user's own model."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from statistics import fmean

from ampflash.doctor.comparison import Choice, choices_in, divergence, led_along
from ampflash.doctor.findings import Check, Finding, Status
from ampflash.doctor.isolation import isolated
from ampflash.doctor.lossy_options import (
    NOTABLE_DIVERGENCE,
    STORED_DRAFTER,
    STORED_TARGET,
    drafter_options,
    flags_of,
    target_options,
)
from ampflash.doctor.questions import greedy_requests
from ampflash.engine.replies import events_of, tokens_in, tokens_per_round
from ampflash.engine.runner import Runner
from ampflash.options import EngineOptions
from ampflash.specs import EngineSpec, Request
from ampflash.startup.autotune import AUTOTUNE_REPLY_TOKENS
from ampflash.startup.prepare import prepare

Replies = Sequence[Sequence[Choice]]

# Warn if the likeliest token matches the reference's at a smaller share of positions than this. KL alone can miss
# errors, as it is estimated from only the top 20 tokens.
_USUAL_AGREEMENT = 0.9


def check_precisions(options: EngineOptions, served: EngineSpec, max_tokens: int) -> Check[None]:
    stored = replace(options, **STORED_TARGET)
    if replies := (yield from isolated("KL", _stored_replies(stored, max_tokens))):
        lossy = {flags_of(changes): replace(stored, **changes) for changes in target_options(served)}
        for name, each in (lossy | {"As served, with your flags": options}).items():
            yield from isolated("KL", _check_divergence(name, each, replies, max_tokens))
    if served.target.head_in_halves:
        yield from isolated("head", check_head(options, max_tokens))
    if served.drafter and served.drafter.has_weights:
        for changes in drafter_options():
            each = replace(options, **{**STORED_DRAFTER, **changes})
            yield from isolated(
                "acceptance", _check_acceptance(flags_of(changes) or "Drafter as stored", each, max_tokens)
            )


def sized_for(spec: EngineSpec, requests: Sequence[Request]) -> EngineSpec:
    """Shrinks the KV cache to what `requests` need, to leave room for the weights at their stored precision."""
    # The context must also hold autotuning's prompts, because autotuning turns off any option that it cannot check.
    tuning = (len(prompt) + AUTOTUNE_REPLY_TOKENS for prompt in (*spec.autotune.prompts, *spec.autotune.long_prompts))
    tuned = min(max(tuning, default=0), spec.max_model_len or spec.target.max_positions)
    context = min(spec.target.max_positions, max(tuned, *(len(each.prompt) + each.max_tokens for each in requests)))
    small_cache = replace(spec, kv_cache_bytes=0, host_cache_bytes=0, prefix_caching=False)
    return replace(small_cache, max_model_len=context, max_num_seqs=1)


def _start(options: EngineOptions, max_tokens: int, *, drafting: bool = False) -> tuple[Runner, list[Request]]:
    model = prepare(options, need_tokenizer=True)
    requests = greedy_requests(model, max_tokens)
    return Runner(sized_for(model.spec if drafting else replace(model.spec, drafter=None), requests)), requests


def _stored_replies(options: EngineOptions, max_tokens: int) -> Check[Replies]:
    runner, requests = _start(options, max_tokens)
    with closing(runner):
        replies = [choices_in(list(events_of(runner, request))) for request in requests]
    text = f"From the model as stored, in nats a token, over {sum(map(len, replies)):,} tokens of short replies:"
    yield Finding(Status.INFO, "KL", text)
    return replies


def _check_divergence(name: str, options: EngineOptions, replies: Replies, max_tokens: int) -> Check[None]:
    runner, requests = _start(options, max_tokens)
    with closing(runner):
        pairs = [
            pair
            for request, reply in zip(requests, replies, strict=True)
            for pair in zip(reply, led_along(runner, request, reply), strict=True)
        ]
    values = [divergence(*pair) for pair in pairs]
    mean, same = fmean(values), fmean(stored.token == other.token for stored, other in pairs)
    close = mean <= NOTABLE_DIVERGENCE and same >= _USUAL_AGREEMENT
    status = Status.OK if close else Status.WARNING if math.isfinite(mean) else Status.FAILED
    yield Finding(status, "KL", f"mean {mean:.5f}, most {max(values):.3f}, same token {same:6.1%}: {name}")


def check_head(options: EngineOptions, max_tokens: int) -> Check[None]:
    """Checks that the int4x2 LM head's fast path samples the same tokens as its exact path.

    The fast path computes exact logits only for the tokens that may reach the top k. The KL checks never run it,
    because they ask for logprobs, and such a request always takes the exact path.
    """
    runner, greedy = _start(options, max_tokens)
    requests = [*greedy[::2], *(replace(each, temperature=1.0, top_k=64) for each in greedy[1::2])]
    with closing(runner):
        pairs = [
            [[token.id for token in tokens_in(events_of(runner, replace(each, top_logprobs=top)))] for top in (1, 0)]
            for each in requests
        ]
    if differing := sum(full != short for full, short in pairs):
        text = f"The head's shortcut changes {differing} of {len(pairs)} replies. --embedding-precision int8 has none."
        yield Finding(Status.WARNING, "head", text)
    else:
        tokens = sum(len(full) for full, _ in pairs)
        yield Finding(Status.OK, "head", f"The head's shortcut changes none of {tokens:,} greedy and sampled tokens")


def _check_acceptance(name: str, options: EngineOptions, max_tokens: int) -> Check[None]:
    runner, requests = _start(options, max_tokens, drafting=True)
    with closing(runner):
        rate = tokens_per_round(list(events_of(runner, request)) for request in requests)
    yield Finding(Status.INFO, "acceptance", f"{rate:.2f} tokens a round: {name}")
