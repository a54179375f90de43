"""The back end against vLLM's own classes. No model runs, so any build of vLLM will do."""

import pytest
import torch
from ampflash.attention import UnsupportedCallError
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import AttentionCGSupport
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
def test_the_layers_of_gemma_and_dflash_are_valid_on_an_rtx_3090(backend, layer, cache_type):
    assert reasons(backend, kv_cache_dtype=cache_type, **layer) == []


@pytest.mark.parametrize(
    "change",
    [
        {"device_capability": DeviceCapability(7, 5)},
        {"head_size": 576},
        {"has_sink": True},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"kv_cache_dtype": "int4_per_token_head"},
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
