"""Registers ampflash's kernels as an attention implementation for Hugging Face transformers.

The kernels take no dense mask. But in causal, sliding-window, padding, packing and image masks, each query sees one
contiguous range of keys. So a mask is converted, once for all layers, to each query's first and last key.
"""

from typing import Any

import torch
from torch import Tensor

from ampflash.attention.calls import flash_attn_func
from ampflash.attention.checks import UnsupportedCallError

_NAME = "ampere"  # not "ampflash": transformers takes a name that contains "flash" to mean flash-attn
_MISSING = ("output_attentions", "position_bias", "s_aux")
_NOT_ONE_RUN = "a row's mask must be one unbroken run of keys, with no bias; pad on the left"


def register_with_transformers() -> str:
    """Registers these kernels with transformers. Returns the `attn_implementation` name that selects them."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    return _NAME


def _require(condition: Tensor, reason: str) -> None:
    if torch.compiler.is_compiling() or (condition.is_cuda and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(condition, reason)
    elif not condition:
        raise UnsupportedCallError([reason])


def _to_spans(mask: Tensor) -> Tensor:
    """Turns a boolean or additive mask [batch, 1, rows, keys] into (first key, last key): [batch, 1, rows, 2]."""
    if mask.is_floating_point():
        _require(((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all(), _NOT_ONE_RUN)
        mask = mask == 0
    counts = mask.sum(-1)
    first = mask.to(torch.uint8).argmax(-1)
    last = mask.shape[-1] - 1 - mask.flip(-1).to(torch.uint8).argmax(-1)
    _require(((counts == 0) | (last - first + 1 == counts)).all(), _NOT_ONE_RUN)
    return torch.stack([first, first + counts - 1], -1).to(torch.int32)


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    from transformers.masking_utils import sdpa_mask

    mask = sdpa_mask(*args, **kwargs)
    return None if mask is None else _to_spans(mask)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    reasons = [
        f"{name} is not supported" for name in _MISSING if kwargs.get(name) is not None and kwargs[name] is not False
    ]
    if attention_mask is not None and (attention_mask.dim() != 4 or attention_mask.shape[1] != 1):
        reasons.append(f"the mask has shape {list(attention_mask.shape)}, not [batch, 1, rows, keys]")
    if reasons:
        raise UnsupportedCallError(reasons)

    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    batch, rows = q.shape[:2]
    causal, spans = False, None
    if attention_mask is not None:
        spans = attention_mask if attention_mask.dtype == torch.int32 else _to_spans(attention_mask[..., : k.shape[1]])
        spans = spans[:, 0].expand(batch, rows, 2)
    elif rows > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        # With several query rows, transformers passes no mask only if the first row is at position 0. So any keys after
        # the first `rows` are a static cache's unused slots, and are cut off.
        causal, k, v = True, k[:, :rows], v[:, :rows]
    out = flash_attn_func(q, k, v, dropout, scaling, causal, softcap=softcap or 0.0, spans=spans, span_rule="only")
    return out, None
