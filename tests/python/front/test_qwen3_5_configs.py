"""What is read from Qwen3.5's config, and what is refused."""

import pytest
import transformers
from ampflash import StartupError, _native
from ampflash.specs import Scheme
from ampflash.specs.models import DeltaNetLayerSpec
from preparing import from_config, prepared
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

TEXT = {
    "model_type": "qwen3_5_text",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "max_position_embeddings": 4096,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e7, "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize("changes", [{}, {"full_attention_interval": 2, "rope_parameters": YARN}])
def test_missing_keys_default_as_in_transformers(tmp_path, changes):
    decoder = from_config(tmp_path, {"model_type": "qwen3_5", "text_config": TEXT | changes}).decoder
    wanted = transformers.Qwen3_5TextConfig(**TEXT | changes)
    assert list(decoder.attention_layers()) == [i for i, it in enumerate(wanted.layer_types) if it == "full_attention"]
    heads = {"key_heads": wanted.linear_num_key_heads, "value_heads": wanted.linear_num_value_heads}
    assert decoder.layers[0] == DeltaNetLayerSpec(**heads)
    attention, rotary = decoder.layers[-1], Qwen3_5TextRotaryEmbedding(wanted)
    assert (attention.kv_heads, attention.head_dim) == (wanted.num_key_value_heads, wanted.head_dim)
    assert attention.rope_frequencies == pytest.approx(rotary.inv_freq.tolist(), rel=1e-5)
    assert attention.rope_magnitude == pytest.approx(rotary.attention_scaling)


@pytest.mark.parametrize(
    ("changes", "ranks", "named"),
    [
        ({"linear_value_head_dim": 64}, 1, "heads of size 64"),
        ({"linear_conv_kernel_dim": 3}, 1, "3 taps"),
        ({"output_gate_type": "sigmoid"}, 1, "output_gate_type 'sigmoid'"),
        ({"layer_types": ["sliding_attention"] * 8}, 1, "layer_types"),
        ({"partial_rotary_factor": 0.1}, 1, "RoPE to 24 of a head's 256"),
        ({"num_hidden_layers": 7}, 1, "ends with linear attention"),
        ({"linear_num_value_heads": 24}, 1, "24 value heads over 16 key heads"),
        ({"linear_num_key_heads": 2}, 4, "4 ranks cannot share"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, changes, ranks, named):
    def plan():
        from_config(tmp_path, TEXT | changes)
        _native.plan(prepared(tmp_path, load_format="dummy", tensor_parallel_size=ranks).spec)

    with pytest.raises((StartupError, _native.Error), match=named):
        plan()


def test_only_attention_layers_can_keep_their_cache_in_16_bits(tmp_path):
    options = {"kv_cache_dtype": "int8_per_token_head", "kv_cache_dtype_skip_layers": ["2"]}
    with pytest.raises(StartupError, match="cannot take '2'"):
        from_config(tmp_path, TEXT, **options)


GATES = [f"model.language_model.layers.0.linear_attn.in_proj_{gate}" for gate in "ab"]
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
AUTO_ROUND["extra_config"] = {name: {"bits": 16, "data_type": "fp"} for name in GATES}
INT4, FP8 = Scheme(group_size=128), Scheme(codec="fp8", group_size=-1)


@pytest.mark.parametrize(
    ("settings", "mtp_layer"),
    [
        (AUTO_ROUND | {"block_name_to_quantize": "model.language_model.layers"}, None),
        (AUTO_ROUND | {"block_name_to_quantize": ["model.language_model.layers", "mtp.layers"]}, INT4),
        (AUTO_ROUND | {"block_name_to_quantize": "model.language_model.layers,mtp.layers"}, INT4),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": [*GATES, "mtp"]}, None),
        ({"quant_method": "fp8", "modules_to_not_convert": [*GATES, "mlp.gate", "mtp.fc"]}, FP8),
    ],
)
def test_the_gates_and_the_mtp_layer_have_their_own_precision(tmp_path, settings, mtp_layer):
    config = {"model_type": "qwen3_5", "text_config": TEXT | {"mtp_num_hidden_layers": 1}}
    exceptions = dict(
        from_config(tmp_path, config | {"quantization_config": settings}).checkpoint.quantization.exceptions
    )
    assert [name for name in exceptions if "mtp" not in name] == [f"layers.0.linear_attn.in_proj_{it}" for it in "ab"]
    assert exceptions.get("mtp.layers.0.mlp.up_proj") == mtp_layer
    assert "mtp.fc" not in exceptions
