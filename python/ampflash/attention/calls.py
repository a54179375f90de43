"""The public attention functions. As in flash-attn 2.1 and later, causal masks are aligned to the bottom right."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ampflash.attention.checks import Checks
from ampflash.attention.kernels import attend_op, write_cache_op
from ampflash.attention.options import Options

_INT32 = [torch.int32]


def _attend(
    q: Tensor,
    cache: tuple[Tensor, Tensor, Tensor],
    sequences: tuple[Tensor, Tensor, int],
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    num_splits: int,
    return_softmax_lse: bool,
    options: Options,
) -> Tensor | tuple[Tensor, Tensor]:
    rows = q.flatten(0, -3)
    out = torch.empty(rows.shape, dtype=q.dtype, device=q.device)
    lse = torch.empty(rows.shape[:2], dtype=torch.float32, device=q.device) if return_softmax_lse else None
    attend_op(
        out,
        lse,
        rows,
        *cache,
        *sequences,
        q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        window_size[0],
        0 if causal else window_size[1],
        softcap,
        num_splits,
        options.get("k_scale"),
        options.get("v_scale"),
        options.get("spans"),
        options.get("span_rule", "inside_window"),
        options.get("tree_ancestors"),
        options.get("batch_invariant", False),
        options.get("fp16_value_sums", False),
        options.get("int8_scores", False),
    )
    return out.view(q.shape) if lse is None else (out.view(q.shape), lse.view(q.shape[:-1]).transpose(-1, -2))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    *,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Attention over a ragged batch.

    `q` is [rows, heads, dim]. `k` and `v` are [tokens, kv_heads, dim], or with `block_table`
    [pages, page_size, kv_heads, dim]. `seqused_k`, if given, overrides the key counts in `cu_seqlens_k`. Without
    `block_table`, `cu_seqlens_k` is still needed, for where each sequence's keys start. `max_seqlen_q` must be at least
    the longest query sequence's length; `max_seqlen_k` is not used.

    Returns a tensor like `q`, or with `return_softmax_lse` that and the log-sum-exp, float32 [heads, rows].
    """
    checks = Checks(q.device)
    key_dims = 3 if block_table is None else 4
    checks.dimensions({"q": (q, 3), "k": (k, key_dims), "v": (v, key_dims), "cu_seqlens_q": (cu_seqlens_q, 1)})
    count = cu_seqlens_q.shape[0] - 1
    checks.attention(q, k, v, {**options, "dropout_p": dropout_p})
    checks.softmax(softmax_scale, softcap, window_size)
    checks.tensor("cu_seqlens_q", cu_seqlens_q, _INT32, [None])
    checks.tensor("cu_seqlens_k", cu_seqlens_k, _INT32, [count + 1])
    checks.tensor("seqused_k", seqused_k, _INT32, [count])
    if block_table is not None:
        checks.pages(k, block_table, count)
    if cu_seqlens_k is None and (block_table is None or seqused_k is None):
        checks.fail("cu_seqlens_k may be None only with both block_table and seqused_k")
    if max_seqlen_q < 1 and q.shape[0] > 0:
        checks.fail(f"max_seqlen_q is {max_seqlen_q}, but there are rows")
    checks.finish()

    table = cu_seqlens_k if block_table is None else block_table
    lengths = cu_seqlens_k.diff() if seqused_k is None and cu_seqlens_k is not None else seqused_k
    assert table is not None and lengths is not None
    return _attend(
        q,
        (k, v, table),
        (cu_seqlens_q, lengths, max_seqlen_q),
        softmax_scale,
        causal,
        window_size,
        softcap,
        num_splits,
        return_softmax_lse,
        options,
    )


def _append_slots(lengths: Tensor, count: int, table: Tensor, page_tokens: int) -> Tensor:
    positions = lengths[:, None] + torch.arange(count, device=lengths.device)
    if table.dim() == 1:
        return (table[:, None].long() * page_tokens + positions).flatten()
    return (table.gather(1, positions // page_tokens).long() * page_tokens + positions % page_tokens).flatten()


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Attention over a cache, after writing `k` and `v`, if given, at position `cache_seqlens`.

    `q` is [batch, rows, heads, dim]. The caches are [batch, tokens, kv_heads, dim], or with `block_table`
    [pages, page_size, kv_heads, dim]. Without `cache_seqlens`, every token of the caches is attended to.

    Returns a tensor like `q`, or with `return_softmax_lse` that and the log-sum-exp, float32 [batch, heads, rows].
    """
    checks = Checks(q.device)
    checks.dimensions({"q": (q, 4), "k_cache": (k_cache, 4), "v_cache": (v_cache, 4), "k": (k, 4), "v": (v, 4)})
    batch, rows = q.shape[:2]
    scales = (options.get("k_scale"), options.get("v_scale"))
    checks.attention(q, k_cache, v_cache, options)
    checks.softmax(softmax_scale, softcap, window_size)
    checks.tensor("cache_batch_idx", cache_batch_idx, _INT32, [batch])
    if block_table is not None:
        checks.pages(k_cache, block_table, batch)
        if cache_batch_idx is not None:
            checks.fail("cache_batch_idx cannot go with block_table")
    elif cache_batch_idx is None and k_cache.shape[0] < batch:
        checks.fail(f"the cache holds {k_cache.shape[0]} sequences, but q has {batch}")
    if k is not None and v is not None and cache_seqlens is not None:
        checks.new_tokens([batch, k.shape[1]], (k, v), (k_cache, v_cache), scales)
    elif k is not None or v is not None:
        checks.fail("appending needs all of k, v and cache_seqlens")
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    appended = 0 if k is None else k.shape[1]
    if isinstance(cache_seqlens, Tensor):
        checks.tensor("cache_seqlens", cache_seqlens, _INT32, [batch])
    elif cache_seqlens is not None and not 0 <= cache_seqlens <= capacity - appended:
        checks.fail(f"{cache_seqlens} cached and {appended} new tokens do not fit a cache of {capacity}")
    checks.finish()

    if not isinstance(cache_seqlens, Tensor):
        length = capacity if cache_seqlens is None else cache_seqlens
        cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    indices = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    table = block_table if block_table is not None else cache_batch_idx if cache_batch_idx is not None else indices
    if k is not None and v is not None:
        slots = _append_slots(cache_seqlens, appended, table[:batch], k_cache.shape[1])
        write_cache_op(k_cache, v_cache, *scales, k.flatten(0, 1), v.flatten(0, 1), slots)
        cache_seqlens = cache_seqlens + appended
    row_starts = indices if rows == 1 else indices * rows
    return _attend(
        q,
        (k_cache, v_cache, table),
        (row_starts, cache_seqlens, rows),
        softmax_scale,
        causal,
        window_size,
        softcap,
        num_splits,
        return_softmax_lse,
        options,
    )


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    *,
    return_softmax_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Attention over a dense batch: `flash_attn_with_kvcache` with `k` and `v` as full caches."""
    keywords: dict[str, Any] = {**options, "dropout_p": dropout_p}
    return flash_attn_with_kvcache(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        return_softmax_lse=return_softmax_lse,
        **keywords,
    )


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    compact_keys: bool = False,
) -> None:
    """Writes `k` and `v` [rows, kv_heads, dim] into caches [pages, page_size, kv_heads, dim].

    Row i goes to `slots[i]`, which is `page * page_size + offset in the page`. A negative slot skips the row.

    An 8-bit cache needs `k_scale` and `v_scale`. If they have the shape [pages, page_size, kv_heads], this call writes
    them too, from the largest magnitude in each head of each row. If they broadcast over tokens, it only reads them.
    """
    checks = Checks(k.device)
    checks.dimensions({"k_cache": (k_cache, 4), "v_cache": (v_cache, 4), "slots": (slots, 1)})
    checks.cache(k_cache, v_cache, k_scale, v_scale, compact_keys)
    checks.tensor("slots", slots, [torch.int64, torch.int32], [None])
    checks.new_tokens([slots.shape[0]], (k, v), (k_cache, v_cache), (k_scale, v_scale))
    checks.finish()
    write_cache_op(k_cache, v_cache, k_scale, v_scale, k, v, slots)
