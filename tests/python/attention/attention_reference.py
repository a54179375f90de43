"""A float64 reference for attention, with an explicit mask."""

import torch

# Twice the unit roundoff: the softmax weights, each key split's partial result and the output are each rounded once.
TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10}


def window_mask(rows, keys, left=-1, right=-1):
    behind = torch.arange(keys - rows, keys)[:, None] - torch.arange(keys)
    return ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))


def reference(q, k, v, seen, scale=None, softcap=0.0):
    """Attention for one sequence. `q` is [rows, heads, dim], `seen` is the mask. Returns the output and log-sum-exp."""
    q, k, v = (tensor.cpu().double() for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(q.shape[1] // v.shape[1], 1) for tensor in (k, v))
    scores = torch.einsum("rhd,khd->hrk", q, k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~seen, -torch.inf)
    return torch.einsum("hrk,khd->rhd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def assert_rows_match(got, wanted):
    errors = (got.cpu().double() - wanted).norm(dim=-1)
    limits = TOLERANCE[got.dtype] * wanted.norm(dim=-1)
    assert (errors <= limits).all(), f"the worst row is {(errors / limits).max():.2f} times the tolerance"


def dequantized(data, scale):
    return data.double() if scale is None else data.double() * scale.double()[..., None]
