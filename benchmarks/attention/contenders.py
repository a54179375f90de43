"""Each contender takes the inputs and returns how to call it. What that needs in advance is not timed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from ampflash.attention import flash_attn_varlen_func
from cases import PAGE_TOKENS, Inputs
from torch import Tensor


class Entry(NamedTuple):
    call: Callable[[Tensor, Tensor], Tensor]  # from keys and values, which the timer rotates through copies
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
        _require(case.cache_type == torch.bfloat16)
        k = torch.cat([k[..., :64], k[..., 256:320]], -1)

    def call(k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = flash_attn_varlen_func(
            inputs.q, k, v, inputs.row_starts, None, case.rows, softmax_scale=case.scale, causal=case.causal,
            window_size=(case.window_left, -1), block_table=inputs.table, seqused_k=inputs.lengths,
            k_scale=inputs.k_scale, v_scale=inputs.v_scale, **options,
        )  # fmt: skip
        return out

    return Entry(call, k, inputs.v)


def flash_attention_2(inputs: Inputs) -> Entry:
    """The build inside PyTorch, on unpaged tensors."""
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
    """On unpaged tensors. Triton compiles for the card that it finds, so on Hopper it is not held to Ampere's set."""
    from torch.nn.attention import flex_attention as flex

    case = inputs.case
    _require(case.cache_type == torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    q = inputs.q.unflatten(0, (case.batch, case.rows)).transpose(1, 2)
    # Even one that hides nothing: without a block mask it does not split the keys.
    mask = flex.create_block_mask(lambda _b, _h, row, key: case.sees(row, key), None, None, case.rows, case.keys)
    tiles: Any = {"BLOCK_M": 32, "BLOCK_N": 32} if case.head_dim == 512 else None  # the default ones do not fit

    def call(k: Tensor, v: Tensor) -> Tensor:
        out: Any = compiled(q, k, v, block_mask=mask, scale=case.scale, enable_gqa=True, kernel_options=tiles)
        return torch.transpose(out, 1, 2)

    return Entry(call, *(inputs.unpaged(pages).transpose(1, 2).contiguous() for pages in (inputs.k, inputs.v)))


def vllm_triton(inputs: Inputs) -> Entry:
    """With the scratch and threshold that its back end gives it, so it splits the keys when vLLM would."""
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
    """Its Ampere-instruction back end, planned on the host for the exact lengths."""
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
    # Programmatic dependent launch is Hopper's.
    return Entry(lambda k, v: wrapper.run(inputs.q, (k, v), enable_pdl=False), inputs.k, inputs.v)


PEERS: dict[str, Callable[[Inputs], Entry]] = {
    "FlashAttention-2": flash_attention_2,
    "FlexAttention": flex_attention,
    "vLLM Triton": vllm_triton,
    "FlashInfer": flashinfer_fa2,
}
VARIANTS: dict[str, Callable[[Inputs], Entry]] = {
    "invariant": partial(ampflash, batch_invariant=True),
    "compact": partial(ampflash, compact_keys=True),
    "fp16 sums": partial(ampflash, fp16_value_sums=True),
    "int8 scores": partial(ampflash, int8_scores=True),
    "both": partial(ampflash, fp16_value_sums=True, int8_scores=True),
}
CONTENDERS: dict[str, Callable[[Inputs], Entry]] = {"ampflash": ampflash, **PEERS, **VARIANTS}
