"""Runs vLLM's own Gemma-4 layers with our back end, to catch changes in how vLLM specifies masks."""

from types import SimpleNamespace

import pytest
import torch
from ampflash.vllm_plugin.backend import AmpflashBackend
from transformers import Gemma4TextConfig
from vllm.config import CacheConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.models import gemma4
from vllm.model_executor.models.gemma4_mm import Gemma4ForConditionalGeneration
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

TOKENS, WINDOW, HEAD_SIZE = 12, 4, 256
IMAGE = range(2, 10)
LAYER_TYPES = ["sliding_attention", "full_attention"]


@pytest.fixture
def config(monkeypatch):
    """Stubs out the projections, which need a process group, and the choice of back end, which needs a card."""
    for name in ("QKVParallelLinear", "RowParallelLinear", "RMSNorm", "get_rope"):
        monkeypatch.setattr(gemma4, name, torch.nn.Identity)
    monkeypatch.setattr(gemma4, "get_tensor_model_parallel_world_size", lambda: 1)
    monkeypatch.setattr(gemma4, "get_tensor_model_parallel_rank", lambda: 0)
    monkeypatch.setattr(
        "vllm.model_executor.layers.attention.attention.get_attn_backend", lambda *_, **__: AmpflashBackend
    )
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        yield config


def attention_of(index, config, cache_type):
    text = Gemma4TextConfig(num_hidden_layers=2, layer_types=LAYER_TYPES, sliding_window=WINDOW)
    cache = CacheConfig(block_size=16, cache_dtype=cache_type)
    config.model_config = SimpleNamespace(is_mm_prefix_lm=True, dtype=torch.bfloat16)
    try:
        return gemma4.Gemma4Attention(
            text, HEAD_SIZE, 1, 1, HEAD_SIZE, 64, cache, prefix=f"model.layers.{index}.self_attn"
        ).attn
    finally:
        config.model_config = None


@pytest.mark.parametrize("cache_type", ["auto", "int8_per_token_head"])
@pytest.mark.parametrize("layer_type", LAYER_TYPES)
def test_only_sliding_layers_see_an_image_both_ways(config, layer_type, cache_type):
    """With zero queries and value p at position p, a row's output is the mean of the positions that it sees."""
    layer = attention_of(LAYER_TYPES.index(layer_type), config, cache_type)
    spec = AmpflashBackend.customize_spec(
        AttentionSpec(
            block_size=16,
            num_kv_heads=1,
            head_size=HEAD_SIZE,
            dtype=layer.kv_cache_torch_dtype,
            kv_quant_mode=get_kv_quant_mode(cache_type),
        )
    )
    layer.kv_cache = torch.zeros(2, 1, 16, spec.page_size_bytes // 16, dtype=torch.uint8).view(spec.dtype)
    starts, lengths = torch.tensor([0, TOKENS], dtype=torch.int32), torch.tensor([TOKENS], dtype=torch.int32)
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=1,
        num_actual_tokens=TOKENS,
        max_query_len=TOKENS,
        max_seq_len=TOKENS,
        block_table_tensor=torch.ones(1, 1, dtype=torch.int32),
        slot_mapping=torch.arange(16, 16 + TOKENS),
        mm_req_doc_ranges={0: [(IMAGE[0], IMAGE[-1])]},
    )
    name = layer.layer_name
    batch = AmpflashBackend.get_builder_cls()(spec, [name], config, torch.device("cpu")).build(0, common)
    values = torch.arange(TOKENS, dtype=torch.bfloat16)[:, None].repeat(1, HEAD_SIZE)
    with set_forward_context({name: batch}, config, slot_mapping={name: common.slot_mapping}):
        if clear := getattr(Gemma4ForConditionalGeneration, "_clear_mm_prefix_for_full_attn_layers", None):
            clear(SimpleNamespace(_full_attn_layer_idxs={1}))  # as vLLM 0.35's model does before each pass
        means = layer(0 * values, values, values)[:, 0].tolist()

    if layer_type == "full_attention":
        assert means == [p / 2 for p in range(TOKENS)]
    else:
        assert means == [(max(p - WINDOW + 1, 0) + (IMAGE[-1] if p in IMAGE else p)) / 2 for p in range(TOKENS)]
