from itertools import accumulate

import pytest
import torch
from ampflash.attention import (
    UnsupportedCallError,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    write_kv_cache,
)
from attention_reference import assert_rows_match, dequantized, reference, window_mask
from hypothesis import given, settings
from hypothesis import strategies as st

BYTE_TYPES = [torch.int8, torch.float8_e4m3fn]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def poisoned(*shape, device, dtype):
    """A tensor with all bits set, which is NaN in every floating-point type."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 255, dtype=torch.uint8, device=device).view(dtype)


@settings(max_examples=60)
@given(
    sequences=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 150)), min_size=1, max_size=4),
    head_dim=st.sampled_from([64, 72, 128, 256, 512]),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 5]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    causal=st.booleans(),
    window=st.tuples(st.sampled_from([-1, 0, 40]), st.sampled_from([-1, 0, 7])),
    softcap=st.sampled_from([0.0, 2.0]),
)
def test_packed_batches_match_the_reference(
    device, sequences, head_dim, kv_heads, group, dtype, causal, window, softcap
):
    torch.manual_seed(0)
    rows, keys = zip(*sequences, strict=True)
    # Slices of a wider projection, as models pass them.
    q = randn(sum(rows), kv_heads * group + 1, head_dim, device=device, dtype=dtype)[:, 1:]
    k, v = randn(sum(keys), 2, kv_heads, head_dim, device=device, dtype=dtype).unbind(1)
    starts = [int32([0, *accumulate(counts)], device) for counts in (rows, keys)]
    out, lse = flash_attn_varlen_func(
        q,
        k,
        v,
        *starts,
        max(rows),
        max(keys),
        causal=causal,
        window_size=window,
        softcap=softcap,
        return_softmax_lse=True,
    )
    for one_q, one_k, one_v, one_out, one_lse in zip(
        q.split(rows), k.split(keys), v.split(keys), out.split(rows), lse.split(rows, 1), strict=True
    ):
        seen = window_mask(len(one_q), len(one_k), window[0], 0 if causal else window[1])
        wanted, wanted_lse = reference(one_q, one_k, one_v, seen, softcap=softcap)
        assert_rows_match(one_out, wanted)
        torch.testing.assert_close(one_lse.cpu().double(), wanted_lse, atol=1e-4, rtol=0)


@pytest.mark.parametrize("cache_type", [torch.bfloat16, *BYTE_TYPES])
@pytest.mark.parametrize("paged", [False, True])
def test_appending_to_a_cache(device, cache_type, paged):
    shape = (9, 32, 2) if paged else (3, 96, 2)
    table = int32([[7, 2, 5], [0, 8, 3]] if paged else [2, 0], device)
    caches = [poisoned(*shape, 256, device=device, dtype=cache_type) for _ in "kv"]
    scales = [poisoned(*shape, device=device, dtype=torch.float32) if cache_type in BYTE_TYPES else None for _ in "kv"]
    where = {"block_table" if paged else "cache_batch_idx": table, "k_scale": scales[0], "v_scale": scales[1]}
    k, v = randn(2, 2, 70, 2, 256, device=device)
    q = randn(2, 70, 4, 256, device=device)
    flash_attn_with_kvcache(q[:, :61], *caches, k[:, :61], v[:, :61], cache_seqlens=0, **where)
    # The second sequence is rewound by 31 tokens, so its new rows overwrite cached ones.
    new = [torch.stack([rows[0, 61:], rows[1, 30:39]]) for rows in (q, k, v)]
    out = flash_attn_with_kvcache(
        new[0], *caches, *new[1:], cache_seqlens=int32([61, 30], device), causal=True, **where
    )
    for sequence, length in enumerate((70, 39)):
        held = [
            dequantized(*pair)[table[sequence]].view(-1, 2, 256)[:length] for pair in zip(caches, scales, strict=True)
        ]
        for stored, given_rows in zip(held, (k, v), strict=True):
            torch.testing.assert_close(stored, given_rows[sequence, :length].double(), atol=0.02, rtol=2**-4)
        assert_rows_match(out[sequence], reference(new[0][sequence], *held, window_mask(9, length, right=0))[0])


def test_int8_is_rounded_to_steps_of_each_heads_peak(device):
    k, v = randn(2, 5, 3, 80, device=device)
    v[1] = 0
    k_cache, v_cache = torch.ones(2, 2, 16, 3, 80, dtype=torch.int8, device=device)
    k_scale, v_scale = torch.ones(2, 2, 16, 3, device=device)
    write_kv_cache(
        k, v, k_cache, v_cache, torch.tensor([17, 18, 19, 20, -1], device=device), k_scale=k_scale, v_scale=v_scale
    )
    for rows, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        step = rows[:4].double().abs().amax(-1, keepdim=True) / 127
        assert ((dequantized(cache, scale)[1, 1:5] - rows[:4]).abs() <= 0.5001 * step).all()
        cache[1, 1:5] = 1
        assert (cache == 1).all()


def test_fp8_is_rounded_as_pytorch_rounds_it(device):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).nan_to_num()
    rows = every_value.view(-1, 1, 512).to(device)
    k_cache, v_cache = torch.empty(2, 8, 16, 1, 512, dtype=torch.float8_e4m3fn, device=device)
    scales = torch.tensor([1, 0.25], device=device)
    write_kv_cache(rows, rows, k_cache, v_cache, torch.arange(128, device=device), k_scale=scales[0], v_scale=scales[1])
    for cache, scale in zip((k_cache, v_cache), scales.tolist(), strict=True):
        wanted = (every_value.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert torch.equal(cache.cpu().flatten().float(), wanted.float())


def test_compact_keys_with_a_tree(device):
    parents = [-1, 0, 0, 1, 2, 2, 5]
    seen = torch.cat([torch.ones(7, 93), torch.eye(7)], 1).bool()
    for node, parent in list(enumerate(parents))[1:]:
        seen[node] |= seen[parent]
    ancestors = (seen[:, 93:] * 2 ** torch.arange(7)).sum(-1).to(device, torch.int32)
    q = randn(1, 7, 8, 512, device=device)
    k, v = randn(2, 1, 100, 1, 512, device=device)
    k[..., 64:256], k[..., 320:] = v[..., 64:256], v[..., 320:]
    rotated = torch.cat([k[..., :64], k[..., 256:320]], -1)
    out = flash_attn_func(q, rotated, v, causal=True, compact_keys=True, tree_ancestors=ancestors[None])
    assert_rows_match(out[0], reference(q[0], k[0], v[0], seen)[0])


@pytest.mark.parametrize("rule", ["inside_window", "beyond_window", "only"])
def test_image_spans(device, rule):
    q, k, v = randn(3, 1, 90, 2, 256, device=device)
    spans = torch.full((1, 90, 2), -1, dtype=torch.int32)
    spans[0, 20:70] = torch.tensor([20, 69])
    image = torch.zeros(90, 90, dtype=torch.bool)
    image[20:70, 20:70] = True
    text = window_mask(90, 90, 15, 0)
    seen = {"inside_window": text | (image & window_mask(90, 90, 15)), "beyond_window": text | image, "only": image}
    out = flash_attn_func(q, k, v, causal=True, window_size=(15, 0), spans=spans.to(device), span_rule=rule)
    assert_rows_match(out[0], reference(q[0], k[0], v[0], seen[rule])[0])


def test_a_misaligned_query_is_copied(device):
    q = randn(1, 3, 2, 67, device=device)[..., 3:]
    k, v = randn(2, 1, 20, 2, 64, device=device)
    assert_rows_match(flash_attn_func(q, k, v)[0], reference(q[0], k[0], v[0], window_mask(3, 20))[0])


def decode_step(q, k_cache, v_cache, k, v, lengths, table):
    return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=table, causal=True)


def decode_inputs(device, rows, lengths):
    q, k, v = randn(3, 2, rows, 2, 256, device=device)
    caches = [randn(8, 32, 2, 256, device=device) for _ in "kv"]
    return [q, *caches, k, v, int32(lengths, device), torch.randperm(8).view(2, 4).to(device, torch.int32)]


def assert_decoded(out, q, k_cache, v_cache, k, v, lengths, table):
    for i, length in enumerate(lengths.tolist()):
        held = [cache[table[i]].flatten(0, 1)[: length + q.shape[1]] for cache in (k_cache, v_cache)]
        assert torch.equal(held[0][length:], k[i])
        assert torch.equal(held[1][length:], v[i])
        assert_rows_match(out[i], reference(q[i], *held, window_mask(q.shape[1], len(held[0]), right=0))[0])


def test_compiles_to_one_graph_for_all_sizes(device):
    # Inductor's C++ build would take most of the suite's time on the CPU.
    compiled = torch.compile(
        decode_step, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for rows, stance in ((5, "default"), (9, "fail_on_recompile")):
        inputs = decode_inputs(device, rows, [100, 3])
        with torch.compiler.set_stance(stance):
            assert_decoded(compiled(*inputs), *inputs)


def test_a_captured_graph_follows_its_inputs(device):
    if device == "cpu":
        pytest.skip("the CPU has no graphs")
    inputs = decode_inputs(device, 9, [0, 0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # captures on its own stream, so a launch on any other would be missed
        out = decode_step(*inputs)
    for lengths in ([100, 3], [31, 119]):
        for captured, fresh in zip(inputs, decode_inputs(device, 9, lengths), strict=True):
            captured.copy_(fresh)
        graph.replay()
        assert_decoded(out, *inputs)


def test_an_unsupported_call_lists_every_reason():
    q = torch.zeros(4, 3, 520, requires_grad=True)
    k = v = torch.zeros(2, 24, 2, 520, dtype=torch.int8)
    with pytest.raises(UnsupportedCallError) as caught:
        flash_attn_varlen_func(
            q, k, v, torch.tensor([0, 4]), None, 4, None, 0.1, block_table=int32([[0], [1]], "cpu"),
            alibi_slopes=torch.ones(3), deterministic=True, sinks=None,
        )  # fmt: skip
    wanted = [
        "head size is 520",
        "needs k_scale",
        "needs v_scale",
        "q is torch.float32",
        "q requires a gradient",
        "3 query heads",
        "alibi_slopes is not supported",
        "no argument sinks",
        "dropout_p is not supported",
        "cu_seqlens_q is torch.int64",
        "block_table has shape [2, 1], not [1, any]",
        "a page holds 24 tokens",
        "cu_seqlens_k may be None only",
    ]
    assert len(caught.value.reasons) == len(wanted)
    assert all(part in str(caught.value) for part in wanted)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"q": torch.zeros(3, 2, 64)}, "q has 3 dimensions, not 4"),
        ({"cache_seqlens": 16}, "16 cached and 1 new tokens do not fit a cache of 16"),
        ({"cache_seqlens": None}, "appending needs all of"),
        ({"v": torch.zeros(1, 1, 2, 64, dtype=torch.float16)}, "the new v is torch.float16"),
        ({"k_scale": torch.ones(())}, "takes no k_scale"),
        ({"k_cache": torch.zeros(1, 16, 2, 128, dtype=torch.bfloat16)[..., ::2]}, "not contiguous"),
        ({"spans": torch.zeros(1, 2, dtype=torch.int32)}, "spans has shape"),
        ({"span_rule": "all"}, "span_rule is 'all'"),
        ({"softmax_scale": 0.0}, "not positive"),
        ({"int8_scores": True}, "needs int8 keys"),
        ({"compact_keys": True}, "head size of 512"),
    ],
)
def test_bad_arguments_are_refused(changes, reason):
    new = dict.fromkeys("qkv", torch.zeros(1, 1, 2, 64, dtype=torch.bfloat16))
    caches = {name: torch.zeros(1, 16, 2, 64, dtype=torch.bfloat16) for name in ("k_cache", "v_cache")}
    with pytest.raises(UnsupportedCallError, match=reason):
        flash_attn_with_kvcache(**{**new, **caches, "cache_seqlens": 3, **changes})
