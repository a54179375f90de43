"""The attention kernels being compared. Each function does its untimed set-up, and returns the call to time."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from ampflash.attention import flash_attn_varlen_func
from sections.attention_cases import PAGE_TOKENS, Inputs
from torch import Tensor

# Triton compiles for the card that it finds. On Hopper, this keeps it to Ampere's matrix instructions.
os.environ.setdefault("DISABLE_MMA_V3", "1")

# FlexAttention's default tile sizes spill registers or do not fit, so these were tuned on an H100.
# (head size, is prefill): (queries per tile, keys per tile, warps, stages)
FLEX_TILES = {
    (128, False): (128, 64, 8, 3),
    (256, False): (32, 64, 4, 2),
    (512, False): (32, 32, 4, 2),
    (256, True): (64, 64, 4, 2),
    (512, True): (32, 32, 4, 2),
}
# Tried in turn on cards whose shared memory is too small for the tiles above.
SMALLER_FLEX_TILES = [(32, 32, 4, 2), (32, 32, 4, 1), (16, 16, 4, 1)]


class Entry(NamedTuple):
    call: Callable[[Tensor, Tensor], Tensor]  # call(k, v); the timer passes different copies in turn
    k: Tensor
    v: Tensor


class NotApplicable(Exception):
    """The contender has no kernel for the case."""


def _require(condition: bool) -> None:
    if not condition:
        raise NotApplicable


def ampflash(inputs: Inputs, **options: Any) -> Entry:
    case = inputs.case
    k = inputs.k
    if options.keys() & {"compact_keys", "fp16_value_sums", "int8_scores"}:
        _require(case.head_dim == 512)
    if options.get("batch_invariant"):
        _require(case.rows <= 32)
    if options.get("int8_scores"):
        _require(case.cache_type == torch.int8)
    if options.get("compact_keys"):
        _require(case.cache_type != torch.float8_e4m3fn)
        k = torch.cat([k[..., :64], k[..., 256:320]], -1)

    def call(k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = flash_attn_varlen_func(
            inputs.q, k, v, inputs.row_starts, None, case.rows, softmax_scale=case.scale, causal=case.causal,
            window_size=(case.window_left, -1), block_table=inputs.table, seqused_k=inputs.lengths,
            k_scale=inputs.k_scale, v_scale=inputs.v_scale, **options,
        )  # fmt: skip
        return out

    return Entry(call, k, inputs.v)


def ampflash_tree(inputs: Inputs) -> Entry:
    """Our kernel with a tree mask, as in speculative decoding. The tree is a chain, so the result equals causal."""
    case = inputs.case
    _require(case.causal and case.rows < 32)
    ancestors = (2 << torch.arange(case.rows, dtype=torch.int32, device=inputs.q.device)) - 1
    return ampflash(inputs, batch_invariant=True, tree_ancestors=ancestors.repeat(case.batch))


def flash_attention_2(inputs: Inputs) -> Entry:
    """PyTorch's own build of FlashAttention-2, on unpaged tensors."""
    case = inputs.case
    _require(case.head_dim <= 256 and case.cache_type == torch.bfloat16)
    q = inputs.q.unflatten(0, (case.batch, case.rows))
    window = {} if case.window is None else {"window_size_left": case.window_left, "window_size_right": 0}

    def call(k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = torch.ops.aten._flash_attention_forward(
            q, k, v, None, None, case.rows, case.keys, 0.0, case.causal, False, scale=case.scale, **window
        )[0]
        return out

    return Entry(call, inputs.unpaged(inputs.k), inputs.unpaged(inputs.v))


def flex_attention(inputs: Inputs) -> Entry:
    """PyTorch's FlexAttention on unpaged tensors, with the first tile sizes that fit the card."""
    from torch._inductor.exc import InductorError
    from torch.nn.attention import flex_attention as flex

    case = inputs.case
    _require(case.cache_type == torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    q = inputs.q.unflatten(0, (case.batch, case.rows)).transpose(1, 2)
    # FlexAttention splits the keys across SMs only when it has a block mask, so even unmasked cases get one.
    mask = flex.create_block_mask(lambda _b, _h, row, key: case.sees(row, key), None, None, case.rows, case.keys)
    k, v = (inputs.unpaged(pages).transpose(1, 2).contiguous() for pages in (inputs.k, inputs.v))

    def call(tiles: tuple[int, ...], k: Tensor, v: Tensor) -> Tensor:
        options: Any = dict(zip(("BLOCK_M", "BLOCK_N", "num_warps", "num_stages"), tiles, strict=True))
        out: Any = compiled(q, k, v, block_mask=mask, scale=case.scale, enable_gqa=True, kernel_options=options)
        return torch.transpose(out, 1, 2)

    *preferred, smallest = FLEX_TILES[case.head_dim, case.rows > 32], *SMALLER_FLEX_TILES
    for tiles in preferred:
        with suppress(InductorError):
            call(tiles, k, v)
            return Entry(partial(call, tiles), k, v)
    return Entry(partial(call, smallest), k, v)


def vllm_triton(inputs: Inputs) -> Entry:
    """vLLM's Triton kernel, with the same split-KV settings that vLLM passes to it."""
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    case = inputs.case
    out = torch.empty_like(inputs.q)
    segments = (min(len(out), 128), case.heads, 16)
    quantization: dict[str, Any] = {"k_descale": None, "v_descale": None}
    if case.cache_type == torch.int8:
        quantization |= {"k_scale_cache": inputs.k_scale, "v_scale_cache": inputs.v_scale}
        quantization |= {"kv_quant_mode": KVQuantMode.INT8_PER_TOKEN_HEAD}
    elif inputs.k_scale is not None:
        scale = inputs.k_scale.expand(case.batch, case.kv_heads)
        quantization = {"k_descale": scale, "v_descale": scale, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}
    launch = partial(
        unified_attention,
        q=inputs.q,
        out=out,
        cu_seqlens_q=inputs.row_starts,
        max_seqlen_q=case.rows,
        seqused_k=inputs.lengths,
        max_seqlen_k=case.keys,
        softmax_scale=case.scale,
        causal=case.causal,
        window_size=(case.window_left, -1 if case.window is None else 0),
        block_table=inputs.table,
        softcap=0,
        q_descale=None,
        seq_threshold_3D=128 // case.kv_heads,
        num_par_softmax_segments=segments[-1],
        softmax_segm_output=torch.empty(*segments, case.head_dim, device=out.device),
        softmax_segm_max=torch.empty(segments, device=out.device),
        softmax_segm_expsum=torch.empty(segments, device=out.device),
        **quantization,
    )

    def call(k: Tensor, v: Tensor) -> Tensor:
        launch(k=k, v=v)
        return out

    return Entry(call, inputs.k, inputs.v)


def flashinfer_fa2(inputs: Inputs) -> Entry:
    """FlashInfer's back end for Ampere, planned on the host for the exact lengths."""
    import flashinfer

    case = inputs.case
    _require(case.cache_type != torch.int8)
    scratch = torch.zeros(512 << 20, dtype=torch.uint8, device=inputs.q.device)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch, "NHD", backend="fa2")
    wrapper.plan(
        inputs.row_starts,
        torch.arange(case.batch + 1, dtype=torch.int32) * inputs.table.shape[1],
        inputs.table.flatten(),
        torch.full((case.batch,), PAGE_TOKENS, dtype=torch.int32),
        case.heads,
        case.kv_heads,
        case.head_dim,
        PAGE_TOKENS,
        causal=case.causal,
        sm_scale=case.scale,
        window_left=case.window_left,
        q_data_type=torch.bfloat16,
        kv_data_type=case.cache_type,
    )
    # Ampere has no programmatic dependent launch, so it is off on Hopper too.
    return Entry(lambda k, v: wrapper.run(inputs.q, (k, v), enable_pdl=False), inputs.k, inputs.v)


Contenders = dict[str, Callable[[Inputs], Entry]]
PEERS: Contenders = {
    "ampflash": ampflash,
    "FlashAttention-2": flash_attention_2,
    "FlexAttention": flex_attention,
    "vLLM Triton": vllm_triton,
    "FlashInfer": flashinfer_fa2,
}
VARIANTS: Contenders = {
    "default": ampflash,
    "invariant": partial(ampflash, batch_invariant=True),
    "tree": ampflash_tree,
    "compact": partial(ampflash, compact_keys=True),
    "fp16 sums": partial(ampflash, compact_keys=True, fp16_value_sums=True),
    "int8 scores": partial(ampflash, compact_keys=True, int8_scores=True),
    "both": partial(ampflash, compact_keys=True, fp16_value_sums=True, int8_scores=True),
}
