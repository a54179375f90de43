"""Passes PyTorch tensors to the C++ kernels. The arguments must already have been validated by checks.py."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

from ampflash import _native

VECTOR_BYTES = 16
_CODECS = {torch.int8: _native.CacheCodec.INT8, torch.float8_e4m3fn: _native.CacheCodec.FP8}
_ENDLESS_PAGE = 2**30  # the page size given for an unpaged cache, so that each sequence lies in a single page


@cache
def _multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _queue(device: torch.device) -> tuple[int, int] | None:
    return (torch.cuda.current_stream(device).cuda_stream, _multiprocessors(device)) if device.type == "cuda" else None


def _made_current(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def workspace(device: torch.device) -> Tensor:
    size = _native.attention_workspace_bytes(_multiprocessors(device)) if device.type == "cuda" else 0
    return torch.empty(size, dtype=torch.uint8, device=device)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _view(tensor: Tensor) -> tuple[int, ...]:
    # Returns the data pointer and all strides but the last. A dimension of size 1 gets stride 0, because PyTorch may
    # report any stride for it, even one that would fail an alignment check.
    steps = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return (tensor.data_ptr(), *(stride if size > 1 else 0 for size, stride in steps))


def _aligned(rows: Tensor) -> Tensor:
    address, *strides = _view(rows)
    offsets = (address, *(stride * rows.element_size() for stride in strides))
    if rows.stride(-1) == 1 and not any(offset % VECTOR_BYTES for offset in offsets):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def _paged(view: tuple[int, ...]) -> tuple[int, ...]:
    """Adds a page stride to the `_view` of an unpaged [token, head, dim] tensor. A paged view is returned unchanged.

    The page stride equals the token stride, so page p starts at token p, and a token index can serve as a page number.
    """
    return view if len(view) == 4 else (*view[:2], *view[1:])


def _scales(scale: Tensor | None, data: Tensor) -> tuple[int, ...]:
    if scale is None:
        return (0, 0, 0, 0)
    shape = data.shape[:-1]
    return _paged((scale.data_ptr(), *(scale if scale.shape == shape else scale.expand(shape)).stride()))


def _cache(
    k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None, page_tokens: int
) -> _native.PagedCache:
    codec = _CODECS.get(k.dtype, _native.CacheCodec.HALF)
    compact_keys = k.shape[-1] != v.shape[-1]
    return _native.PagedCache(
        _paged(_view(k)), _paged(_view(v)), _scales(k_scale, k), _scales(v_scale, v), page_tokens, codec, compact_keys
    )


def attend(
    out: Tensor,
    log_sum_exp: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    row_starts: Tensor,
    lengths: Tensor,
    max_rows: int,
    scale: float,
    window_left: int,
    window_right: int,
    soft_cap: float,
    key_splits: int = 0,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    spans: Tensor | None = None,
    span_rule: str = "inside_window",
    tree_ancestors: Tensor | None = None,
    batch_invariant: bool = False,
    fp16_value_sums: bool = False,
    int8_scores: bool = False,
) -> None:
    """Runs attention. `q` and `out` are [row, head, dim]. The meaning of `table` depends on its shape and that of `k`:

    - `table` is 2-D, and `k` is [page, token, head, dim]: table[sequence, i] is the sequence's i-th page;
    - `table` is 1-D, and `k` is [batch, token, head, dim]: table[sequence] is the sequence's batch index;
    - `table` is 1-D, and `k` is [token, head, dim]: table[sequence] is the index of the sequence's first token.
    """
    q = _aligned(q)
    table = table if table.stride(-1) == 1 else table.contiguous()
    row_starts, lengths = row_starts.contiguous(), lengths.contiguous()
    spans = None if spans is None else spans.contiguous()
    tree_ancestors = None if tree_ancestors is None else tree_ancestors.contiguous()
    rows, heads, head_dim = q.shape
    scratch = workspace(q.device)
    with _made_current(q.device):
        _native.attention(
            q=_view(q),
            out=_view(out),
            log_sum_exp=_address(log_sum_exp),
            is_bf16=q.dtype == torch.bfloat16,
            heads_and_dim=(heads, v.shape[-2], head_dim),
            cache=_cache(k, v, k_scale, v_scale, k.shape[1] if table.dim() == 2 else _ENDLESS_PAGE),
            table=(table.data_ptr(), table.stride(0)),
            sequences=_native.Sequences(row_starts.data_ptr(), lengths.data_ptr(), lengths.shape[0], rows, max_rows),
            scale=scale,
            soft_cap=soft_cap,
            window=(window_left, window_right),
            spans=_address(spans),
            span_rule=_native.SpanRule[span_rule.upper()],
            ancestors=_address(tree_ancestors),
            row_invariant=batch_invariant,
            shortcuts=(fp16_value_sums, int8_scores),
            key_splits=key_splits,
            queue=_queue(q.device),
            workspace=(scratch.data_ptr(), scratch.numel()),
            threads=torch.get_num_threads(),
        )


def write_cache(
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
) -> None:
    """Writes `k` and `v`, which are [row, head, dim], to the cache. Rows past the end of `slots` are ignored."""
    k, v = (rows if rows.stride(-1) == 1 else rows.contiguous() for rows in (k, v))
    slots = slots.to(torch.int64).contiguous()
    with _made_current(k.device):
        _native.write_attention_cache(
            k=_view(k),
            v=_view(v),
            slots=slots.data_ptr(),
            is_bf16=k.dtype == torch.bfloat16,
            shape=(min(slots.shape[0], v.shape[0]), *v.shape[1:]),
            cache=_cache(k_cache, v_cache, k_scale, v_scale, k_cache.shape[1]),
            queue=_queue(k.device),
        )


# Registered as custom operators, the two calls are opaque to torch.compile and do not break its graph.
attend_op = torch.library.custom_op("ampflash::attend", attend, mutates_args=("out", "log_sum_exp"))
write_cache_op = torch.library.custom_op(
    "ampflash::write_cache", write_cache, mutates_args=("k_cache", "v_cache", "k_scale", "v_scale")
)
