"""The specs read from targets' configs agree with transformers' reading of them."""

import json
import math

import pytest
from ampflash import StartupError, _native
from ampflash.specs import Quantization, Scheme
from harness import COMPRESSED, DELETE, SPECULATORS, TARGET, ZLAB, copy_of, run
from preparing import from_config, prepared

PLAIN = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 500000.0,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
WEIGHTS = "quantization_config__config_groups__group_0__weights__"


def test_the_miniature_has_the_geometry_of_its_readme():
    model = prepared(TARGET)
    target = model.spec.target
    geometry = [(layer.head_dim, layer.window, layer.values_from_keys) for layer in target.decoder.layers]
    assert geometry == [(256, 128, False), (256, 128, False), (512, 0, True)] * 2
    assert (target.vocab_size, target.embedding_scale, target.logit_cap, target.tied_head) == (4096, 16, 30, True)
    assert target.checkpoint.quantization == Quantization(packing="gptq", scheme=Scheme(group_size=128))
    assert model.stop_tokens == (1, 50, 106)
    assert (model.defaults.temperature, model.defaults.top_k, model.defaults.top_p) == (1.0, 64, 0.95)


def test_gemma_reads_alike_as_released_and_as_transformers_saves_it(tmp_path):
    transformers = pytest.importorskip("transformers")
    from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRotaryEmbedding

    released = copy_of(TARGET, tmp_path, text_config__num_global_key_value_heads=1)
    layers = prepared(released).spec.target.decoder.layers
    assert [layer.kv_heads for layer in layers] == [2, 2, 1] * 2
    config = transformers.AutoConfig.from_pretrained(released)
    for name, saved in (("multimodal", config), ("text-only", config.text_config)):
        saved.save_pretrained(tmp_path / name)
        assert "per_layer_config" in (tmp_path / name / "config.json").read_text()
        assert prepared(tmp_path / name, load_format="dummy").spec.target.decoder.layers == layers
    rotary = Gemma4TextRotaryEmbedding(config.text_config)
    assert layers[0].rope_frequencies == pytest.approx(rotary.sliding_attention_inv_freq.tolist(), rel=1e-6)
    assert layers[2].rope_frequencies == pytest.approx(rotary.full_attention_inv_freq.tolist(), rel=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "auto"])
def test_the_embedding_scale_is_rounded_to_bf16_as_in_training_whatever_the_config_says(dtype):
    torch = pytest.importorskip("torch")
    for size in (5376, 2816, 3840, 2560, 1536):
        overrides = {"dtype": dtype, "text_config": {"hidden_size": size}}
        scale = prepared(TARGET, load_format="dummy", hf_overrides=overrides).spec.target.embedding_scale
        assert scale == torch.tensor(math.sqrt(size), dtype=torch.bfloat16).item()


@pytest.mark.parametrize("drafter", [ZLAB, SPECULATORS])
def test_nothing_else_follows_a_config_s_dtype(tmp_path, drafter):
    def spec(dtype):
        overrides = {"dtype": dtype, "text_config": {"dtype": dtype}, "vision_config": {"dtype": dtype}}
        overrides |= {"image_token_id": 5, "boi_token_id": 6, "eoi_token_id": 7}
        config = json.loads((drafter / "config.json").read_bytes()) | {"dtype": dtype}
        (tmp_path / "config.json").write_text(json.dumps(config))
        options = {"hf_overrides": overrides, "speculative_config": {"model": str(tmp_path)}}
        return prepared(TARGET, load_format="dummy", **options).spec

    assert spec("bfloat16").vision is not None
    assert spec("float16") == spec("bfloat16")


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192},
        {"rope_type": "yarn", "factor": 2.5, "beta_fast": 16, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.3},
    ],
)
def test_rope_matches_transformers(tmp_path, model_type, scaling):
    transformers = pytest.importorskip("transformers")
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    layer = from_config(tmp_path, PLAIN | {"model_type": model_type, "rope_scaling": scaling}).decoder.layers[0]
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    reference = LlamaRotaryEmbedding(config)
    assert layer.rope_frequencies == pytest.approx(reference.inv_freq.tolist(), rel=1e-6)
    assert layer.rope_magnitude == pytest.approx(reference.attention_scaling)
    config.save_pretrained(tmp_path)  # saved again, this time with the newer `rope_parameters` key
    assert prepared(tmp_path, load_format="dummy").spec.target.decoder.layers[0] == layer


def test_qwen3_windows_only_the_layers_past_max_window_layers(tmp_path):
    config = PLAIN | {"model_type": "qwen3", "sliding_window": 64, "max_window_layers": 1}
    assert [layer.window for layer in from_config(tmp_path, config).decoder.layers] == [0, 0, 0]
    windowed = from_config(tmp_path, config | {"use_sliding_window": True})
    assert [layer.window for layer in windowed.decoder.layers] == [0, 64, 64]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}, "Qwen3MoeForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.5}, "partial RoPE"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_size": None}, "`hidden_size` is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"head_dim": 10**9}, "head_dim"),
    ],
)
def test_other_decoders_are_refused_by_name(tmp_path, changes, named):
    with pytest.raises(StartupError, match=named):
        from_config(tmp_path, PLAIN | {"model_type": "llama"} | changes)


@pytest.mark.parametrize(
    ("source", "changes", "named"),
    [
        (TARGET, {"text_config__enable_moe_block": True}, "needs num_experts"),
        (TARGET, {"text_config__num_hidden_layers": 5}, "6 layer_types for 5 layers"),
        (TARGET, {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        (TARGET, {"quantization_config__bits": 3}, "3-bit int"),
        (TARGET, {"quantization_config__data_type": "mx_fp"}, "mx_fp"),
        (TARGET, {"quantization_config__packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        (TARGET, {"quantization_config__extra_config": {"lm_head": {"bits": 2}}}, "2-bit .* lm_head"),
        (TARGET, {"quantization_config__extra_config": {"layers.(": {"bits": 8}}}, "no regular expression"),
        (TARGET, {"quantization_config": GPTQ | {"bits": 3}}, "GPTQ's 3-bit"),
        (TARGET, {"quantization_config": GPTQ | {"dynamic": {"+:none": {"bits": 2}}}}, "GPTQ's 2-bit"),
        (TARGET, {"quantization_config": GPTQ | {"checkpoint_format": "marlin"}}, "marlin"),
        (TARGET, {"quantization_config": GPTQ | {"pack_dtype": "int16"}}, "int16"),
        (TARGET, {"quantization_config": GPTQ | {"adapter": {"name": "lora"}}}, "adapter"),
        (TARGET, {"quantization_config": AWQ | {"version": "gemv"}}, "gemv"),
        (TARGET, {"quantization_config": AWQ | {"bits": 8}}, "AWQ's 8-bit"),
        (TARGET, {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "e5m2"),
        (COMPRESSED, {"quantization_config__config_groups__group_0__format": "nvfp4-pack-quantized"}, "nvfp4"),
        (COMPRESSED, {f"{WEIGHTS}num_bits": 8, f"{WEIGHTS}type": "float"}, "8-bit float"),
        (COMPRESSED, {f"{WEIGHTS}strategy": "tensor_group"}, "tensor_group"),
        (COMPRESSED, {"quantization_config__transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_other_gemmas_and_quantizations_are_refused_by_name(tmp_path, source, changes, named):
    with pytest.raises(StartupError, match=named):
        prepared(copy_of(source, tmp_path, **changes))


@pytest.mark.parametrize(
    ("written", "packing"),
    [("auto_round:gptqmodel", "gptq_v2"), ("auto_round", "gptq_v2"), ("auto_round:auto_awq", "awq")],
)
def test_autoround_packings(written, packing):
    changes = {"packing_format": written, "sym": False, "extra_config": {"layers.0.mlp": {"bits": 16}}}
    checkpoint = prepared(TARGET, hf_overrides={"quantization_config": changes}).spec.target.checkpoint
    floats = tuple((f"layers.0.mlp.{name}_proj", None) for name in ("gate", "up", "down"))
    scheme = Scheme(group_size=128, symmetric=False)
    assert checkpoint.quantization == Quantization(packing=packing, scheme=scheme, exceptions=floats)


def test_autoround_settings_may_be_in_the_side_file(tmp_path):
    checkpoint = prepared(copy_of(TARGET, tmp_path, quantization_config=DELETE)).spec.target.checkpoint
    assert checkpoint.quantization == Quantization(packing="gptq", scheme=Scheme(group_size=128))


def test_gptq_settings_may_be_in_the_side_file_without_a_method(tmp_path):
    copy = copy_of(COMPRESSED, tmp_path, quantization_config=DELETE)
    (copy / "quantize_config.json").write_text(json.dumps({"bits": 8, "group_size": 64, "desc_act": True}))
    quantization = prepared(copy, load_format="dummy").spec.target.checkpoint.quantization
    assert quantization == Quantization(packing="gptq", scheme=Scheme(codec="int8", group_size=64, act_order=True))


def test_files_saved_on_windows_read_alike(tmp_path):
    copy = copy_of(TARGET, tmp_path)
    for path in copy.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    clean, saved = prepared(TARGET), prepared(copy)
    assert (saved.spec.target.decoder, saved.defaults) == (clean.spec.target.decoder, clean.defaults)
    assert saved.prompt("Hi") == clean.prompt("Hi")


def test_a_context_past_the_models_needs_the_variable(monkeypatch):
    monkeypatch.delenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", raising=False)
    with pytest.raises(StartupError, match=r"5000 exceeds the 4096 .* VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        prepared(TARGET, max_model_len=5000)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert prepared(TARGET, max_model_len=5000).spec.target.max_positions == 5000


LAYER_WEIGHTS, FIRST_LAYER_WEIGHTS = 29_286_727_680, 5376 * (2 * 8192 + 2 * 4096 + 3 * 21504)


@pytest.mark.parametrize(
    ("name", "layer_bytes"),
    [
        ("FP8-dynamic", LAYER_WEIGHTS * (1 + 2 / 64)),
        ("FP8-block", LAYER_WEIGHTS * (1 + 2 / 64)),
        ("AWQ", (LAYER_WEIGHTS - FIRST_LAYER_WEIGHTS) * (0.5 + 2.5 / 64) + FIRST_LAYER_WEIGHTS * 2),
    ],
)
def test_other_releases_are_sized_from_their_configs(full_size, name, layer_bytes):
    def weight_bytes(model):
        return _native.plan(prepared(model, load_format="dummy").spec, 80 * 2**30).weight_bytes

    growth = weight_bytes(full_size.target.with_name(f"gemma-4-31B-it-{name}")) - weight_bytes(full_size.target)
    assert growth == layer_bytes - LAYER_WEIGHTS * (0.5 + 2 / 128)


def test_the_31b_in_fp8_fits_two_3090s_with_a_drafter(full_size):
    model = full_size.target.with_name("gemma-4-31B-it-FP8-dynamic")
    result = run("plan", model, "-sc.model", full_size.zlab, "-tp", 2, "--card-memory", "24126MiB", "--json")
    assert json.loads(result.stdout)["memory"]["max_model_len"] > 131_072
