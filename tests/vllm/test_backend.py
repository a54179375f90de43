"""The back end against vLLM's own classes. No model runs, so any build of vLLM will do."""

from types import SimpleNamespace

import pytest
import torch
from ampflash.attention import UnsupportedCallError
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode


@pytest.fixture(scope="module")
def backend():
    load_general_plugins()
    return AttentionBackendEnum.CUSTOM.get_class()


def reasons(backend, **changes):
    configuration = {
        "head_size": 256,
        "dtype": torch.bfloat16,
        "kv_cache_dtype": "auto",
        "block_size": 16,
        "use_mla": False,
        "has_sink": False,
        "use_sparse": False,
        "use_mm_prefix": True,
        "use_per_head_quant_scales": False,
        "device_capability": DeviceCapability(8, 6),
        "attn_type": "decoder",
    }
    return backend.validate_configuration(**configuration | changes)


def spec(backend, kv_heads, head_size, cache_type):
    dtype = torch.bfloat16 if cache_type == "auto" else torch.int8
    mode = get_kv_quant_mode(cache_type)
    return backend.customize_spec(
        AttentionSpec(block_size=16, num_kv_heads=kv_heads, head_size=head_size, dtype=dtype, kv_quant_mode=mode)
    )


def test_the_entry_point_registers_the_back_end(backend):
    assert backend.full_cls_name() == ("ampflash.vllm_plugin.backend", "AmpflashBackend")
    assert backend.get_builder_cls().get_cudagraph_support(None, None) == AttentionCGSupport.UNIFORM_BATCH


@pytest.mark.parametrize("cache_type", ["auto", "fp8", "int8_per_token_head"])
@pytest.mark.parametrize("layer", [{"use_non_causal": True}, {"has_sliding_window": True}, {"head_size": 512}])
def test_the_reported_case_is_valid_on_an_rtx_3090(backend, layer, cache_type):
    assert reasons(backend, kv_cache_dtype=cache_type, **layer) == []


@pytest.mark.parametrize(
    "change",
    [
        {"device_capability": DeviceCapability(7, 5)},
        {"head_size": 576},
        {"has_sink": True},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"kv_cache_dtype": "float16"},
        {"kv_cache_dtype": "fp8", "head_size": 72},
    ],
)
def test_what_cannot_be_served_is_refused(backend, change):
    assert len(reasons(backend, **change)) == 1


def test_alibi_is_refused(backend):
    with pytest.raises(UnsupportedCallError, match="alibi_slopes"):
        backend.get_impl_cls()(2, 64, 1.0, 2, [0.5, 0.25])


def test_gemmas_int8_pages_need_no_padding(backend):
    sliding, full = (spec(backend, *geometry, "int8_per_token_head") for geometry in ((16, 256), (4, 512)))
    assert sliding.page_size_bytes == 2 * full.page_size_bytes == 16 * 16 * (2 * 256 + 16)


@pytest.mark.parametrize("cache_type", ["auto", "int8_per_token_head"])
def test_an_image_is_bidirectional_until_gemma_clears_it(backend, cache_type):
    """With zero queries and value p at position p, a row's output is the mean of the positions that it sees."""
    layer_spec = spec(backend, 1, 256, cache_type)
    starts, lengths = torch.tensor([0, 12], dtype=torch.int32), torch.tensor([12], dtype=torch.int32)
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=1,
        num_actual_tokens=12,
        max_query_len=12,
        max_seq_len=12,
        block_table_tensor=torch.ones(1, 1, dtype=torch.int32),
        slot_mapping=torch.arange(16, 28),
        mm_req_doc_ranges={0: [(2, 9)]},
    )
    batch = backend.get_builder_cls()(layer_spec, ["layer"], None, torch.device("cpu")).build(0, common)
    attention = backend.get_impl_cls()(1, 256, 1.0, 1, None, 4, cache_type)
    layer = SimpleNamespace(mm_prefix_clamp_sliding_window=True)
    cache = torch.zeros(2, 1, 16, layer_spec.page_size_bytes // 16, dtype=torch.uint8).view(layer_spec.dtype)
    values = torch.arange(12, dtype=torch.bfloat16)[:, None, None].repeat(1, 1, 256)
    attention.do_kv_cache_update(layer, values, values, cache, common.slot_mapping)

    def means():
        return attention.forward(layer, 0 * values, values, values, cache, batch, torch.empty_like(values))[
            :, 0, 0
        ].tolist()

    assert means() == [(max(p - 3, 0) + (9 if 2 <= p <= 9 else p)) / 2 for p in range(12)]
    batch.mm_prefix_query_range_tensor = None
    assert means() == [(max(p - 3, 0) + p) / 2 for p in range(12)]
