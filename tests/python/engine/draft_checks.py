"""Compares the engine's traced drafts with a reference drafter."""

from itertools import pairwise

import torch
from dflash_reference import CANDIDATES
from random_models import with_weights_in


def chains_in(event):
    """Splits a round's traced drafts into chains. Every chain starts with the same top tokens."""
    starts = [index for index, draft in enumerate(event.drafts) if draft.top == event.drafts[0].top]
    return [event.drafts[start:end] for start, end in pairwise([*starts, None])]


def assert_drafts_match(reference, model, prompt, reply):
    assert_rounds_match(reference, model, prompt + reply.ids[:1], reply.rounds)


@torch.no_grad()
def assert_rounds_match(reference, model, tokens, rounds):
    """Checks the drafter's logits at every tree node. The tolerance is twice the reference's own error in bf16."""
    rough_model = with_weights_in(model, torch.bfloat16)
    error = allowed = 0
    for event in rounds:
        sure = sure_candidates(reference, model, tokens)
        for chain in chains_in(event):
            drafts = [draft.id for draft in chain]
            exact, rough = (reference.draft_logits(each, tokens, drafts) for each in (model, rough_model))
            ids = torch.tensor([[token for token, _ in draft.top] for draft in chain])
            found = torch.tensor([[logit for _, logit in draft.top] for draft in chain])
            assert not found.isnan().any()  # max() below would ignore a NaN
            error = max(error, (found - exact.gather(1, ids)).abs().max())
            allowed = max(allowed, 2 * (rough - exact).gather(1, ids).abs().max())
            # The engine's top tokens must neither omit one that clearly ranks higher in the reference, nor repeat one.
            rivals = exact.masked_fill(~sure[: len(chain)], -torch.inf)
            error = max(error, (rivals.topk(5).values - found).max(), (found - exact.topk(5).values).max())
        tokens = tokens + [token.id for token in event.tokens]
    assert 0 < allowed < 0.25
    assert error <= allowed


def sure_candidates(reference, model, tokens):
    """DFlash2 and DSpine score only a few candidates. Marks the tokens that are among them whatever the rounding."""
    if not any(name.endswith("codebook") for name in getattr(reference, "weights", {})):
        return torch.tensor([[True]])
    logits = reference.block_outputs(model, tokens)[2]
    return logits > logits.topk(CANDIDATES + 1).values[:, -1:] + 0.1
