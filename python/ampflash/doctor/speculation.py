"""Starts the user's model as `serve` would, and checks that drafting changes no text and that drafts are accepted."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from ampflash.doctor.comparison import TREE_ROWS, Choice, choices_in
from ampflash.doctor.findings import Check, Finding, Status
from ampflash.doctor.questions import greedy_requests
from ampflash.engine.advice import COLLAPSE_CAUSES, COLLAPSED_TOKENS_PER_ROUND
from ampflash.engine.replies import events_of, tokens_per_round
from ampflash.engine.runner import Runner
from ampflash.options import EngineOptions
from ampflash.specs import EngineSpec, Request
from ampflash.startup.devices import GIB, describe_devices
from ampflash.startup.prepare import prepare

# Two tokens this close in logprob are a near tie: bf16 rounding alone was seen to move a logprob this far.
_NEAR_TIE = 0.25


def check_model(options: EngineOptions, max_tokens: int) -> Check[EngineSpec]:
    """Starts the user's model and checks its speculative decoding. Returns the engine's spec."""
    model = prepare(options, need_tokenizer=True)
    spec = model.spec
    with closing(Runner(spec)) as runner:
        plan = runner.plan
        yield Finding(
            Status.OK,
            "model",
            f"{spec.target.checkpoint.source} starts on {describe_devices(spec)}: "
            f"{plan.weight_bytes / GIB:.2f} GiB of weights a rank, and a context of {plan.max_model_len:,} tokens",
        )
        if spec.target.checkpoint.tensors is None:
            yield Finding(Status.INFO, "model", "The weights are random, so acceptance and KL below mean nothing.")
        if spec.drafter is None:
            yield Finding(Status.INFO, "speculation", "Not tried: there is no --speculative-config.")
        else:
            yield from _check_drafting(runner, greedy_requests(model, max_tokens))
    return runner.spec


def _check_drafting(runner: Runner, requests: Sequence[Request]) -> Check[None]:
    # Distinct salts prevent prefix reuse, which could change the last bits of the logprobs.
    plain = [list(events_of(runner, replace(each, max_drafts=0, cache_salt=f"plain {each}"))) for each in requests]
    drafted = [list(events_of(runner, replace(each, cache_salt=f"drafted {each}"))) for each in requests]
    trees = runner.spec.drafter is not None and runner.spec.drafter.drafts_trees
    yield judge_texts(list(map(choices_in, plain)), list(map(choices_in, drafted)), trees)

    rate, rounds = tokens_per_round(drafted), sum(len(events) - 1 for events in drafted)
    shape = f"trees of {TREE_ROWS} rows" if trees else "chains"
    text = f"{rate:.2f} tokens a round, over {rounds:,} greedy rounds of {shape}"
    if runner.spec.has_trained_drafter and rounds and rate < COLLAPSED_TOKENS_PER_ROUND:
        yield Finding(Status.WARNING, "acceptance", f"{text}, so the drafter gains little. {COLLAPSE_CAUSES}")
    else:
        yield Finding(Status.OK, "acceptance", text)


def judge_texts(plain: Sequence[Sequence[Choice]], drafted: Sequence[Sequence[Choice]], trees: bool) -> Finding:
    """Compares replies generated with and without speculation.

    With chain drafts the tokens must be identical. Tree drafts change the order of floating-point sums, so they may
    swap two tokens whose logprobs are nearly tied.
    """
    compared, gaps = 0, []
    for replies in zip(plain, drafted, strict=True):
        for wanted, found in zip(*replies, strict=False):
            if wanted.token != found.token:
                gaps.append(wanted.top[wanted.token] - wanted.top.get(found.token, -math.inf))
                break
            compared += 1
    if not gaps:
        text = f"The same text with drafts and without: {len(plain)} replies, {compared:,} tokens"
        return Finding(Status.OK, "speculation", text)
    differ = f"{len(gaps)} of {len(plain)} replies differ with drafts"
    if trees and all(gap <= _NEAR_TIE for gap in gaps):
        text = f"{compared:,} tokens are the same; {differ}, each at a near tie (at most {max(gaps):.3f} in logprob)"
        return Finding(Status.OK, "speculation", f"{text}. Trees allow that; num_speculative_tokens rules it out.")
    text = f"{differ}, at tokens up to {max(gaps):.3f} apart in logprob. Serve without --speculative-config."
    return Finding(Status.FAILED, "speculation", text)
