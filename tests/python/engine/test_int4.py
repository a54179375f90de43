"""Compares every int4 checkpoint format with transformers running the dequantized weights."""

import json

import numpy as np
import pytest
import torch
from ampflash import _native
from driver import generate, started
from random_models import assert_as_close_as_bf16, gemma, random_prompt, save
from safetensors.torch import load_file, save_file

IN_ORDER = range(8)
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
FLOAT_MODULE = "model.layers.1.mlp.down_proj"


def packed(codes, order=IN_ORDER):
    """Packs 4-bit values into int32 words along the last axis."""
    nibbles = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 8)[..., order]
    return torch.from_numpy(np.bitwise_or.reduce(nibbles << np.arange(0, 32, 4, dtype=np.uint32), -1).view(np.int32))


def test_the_packer_gives_the_published_words():
    assert packed(torch.arange(8)[None]).item() == 0x76543210
    assert packed(torch.arange(8)[None], AWQ_ORDER).item() == 0x75316420


def stored(packing, codes, scales, zeros, symmetric):
    if packing == "compressed-tensors":
        tensors = {"weight_packed": packed(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
        return tensors if symmetric else tensors | {"weight_zero_point": packed(zeros.T).T}
    if packing == "auto_round:auto_awq":
        return {"qweight": packed(codes.T, AWQ_ORDER), "qzeros": packed(zeros.T, AWQ_ORDER), "scales": scales.T}
    offset = 1 if packing == "auto_round:auto_gptq" else 0
    return {"qweight": packed(codes).T, "qzeros": packed((zeros.T - offset) % 16), "scales": scales.T}


def quantization_config(packing, group, symmetric):
    if packing != "compressed-tensors":
        return {
            "quant_method": "auto-round",
            "packing_format": packing,
            "bits": 4,
            "group_size": group,
            "sym": symmetric,
        }
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": group}
    if group == -1:
        weights |= {"strategy": "channel", "group_size": None}
    return {
        "quant_method": packing,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", FLOAT_MODULE],
    }


def save_quantized(model, folder, packing, group, symmetric, scale_type=torch.float16):
    """Gives the model random int4 weights, with scales of both signs and every zero point."""
    tensors = load_file(save(model, folder) / "model.safetensors")
    for name, module in model.named_modules():
        if not name.endswith(("_proj", "_proj_qkv", "_proj_z")) or name == FLOAT_MODULE:
            continue
        outputs, inputs = module.weight.shape
        group_of = torch.arange(inputs) // (inputs if group == -1 else group)
        shape = (outputs, int(group_of[-1]) + 1)
        codes = torch.randint(16, (outputs, inputs))
        zeros = torch.full(shape, 8) if symmetric else torch.randint(16, shape)
        scales = (torch.randn(shape) * inputs**-0.5 / 5).to(scale_type)
        scales[0] = 1e-5  # subnormal in fp16
        module.weight.data = scales.float()[:, group_of] * (codes - zeros[:, group_of])
        del tensors[f"{name}.weight"]
        for suffix, tensor in stored(packing, codes, scales, zeros, symmetric).items():
            tensors[f"{name}.{suffix}"] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config(packing, group, symmetric)
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


# The inputs are 192 wide, so groups of 128 end in a partial one, and two ranks cut down_proj inside a group.
@pytest.mark.parametrize(
    ("packing", "group", "symmetric", "scale_type"),
    [
        ("auto_round:auto_gptq", 128, True, torch.float16),
        ("auto_round:auto_gptq", -1, True, torch.float16),
        ("auto_round:auto_awq", 64, False, torch.float16),
        ("auto_round", 32, False, torch.float16),
        ("compressed-tensors", 32, True, torch.bfloat16),
        ("compressed-tensors", 128, False, torch.bfloat16),
        ("compressed-tensors", -1, False, torch.float32),
    ],
)
def test_packings_match_their_expanded_values(tmp_path, device, packing, group, symmetric, scale_type):
    model = gemma()
    save_quantized(model, tmp_path, packing, group, symmetric, scale_type)
    prompt = random_prompt(70)
    for ranks in (1, 2):
        with started(tmp_path, device, ranks=ranks) as engine:
            assert_as_close_as_bf16(model, prompt, generate(engine, prompt, 12, top_logprobs=20))


MODULE = "model.layers.0.self_attn.k_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": None}, f"no tensor {MODULE}.scales"),
        ({"qweight": torch.zeros(12, 512, dtype=torch.int32)}, f"{MODULE}.qweight .*12, 512.* 4 and 8 bits"),
        ({"qweight": torch.zeros(48, 512, dtype=torch.int32)}, f"{MODULE}.qzeros has the shape"),
        ({"g_idx": torch.arange(192, dtype=torch.int32) % 3}, f"{MODULE}.g_idx names the group 2"),
        ({"scales": torch.ones(1, 512)}, f"{MODULE}.scales has the shape"),  # without the partial group
        ({"bias": torch.ones(512)}, f"{MODULE} has a bias"),
        ({"qweight": None, "weight": torch.zeros(512, 192, dtype=torch.int8)}, f"no tensor {MODULE}.qweight"),
        ({"qweight": None, "weight": torch.zeros(512, 192, dtype=torch.float8_e5m2)}, "unsupported type F8_E5M2"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(tmp_path, changes, message):
    tensors = save_quantized(gemma(), tmp_path, "auto_round:auto_gptq", 128, True)
    tensors |= {f"{MODULE}.{suffix}": tensor for suffix, tensor in changes.items()}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, tmp_path / "model.safetensors")
    with pytest.raises(_native.Error, match=message), started(tmp_path, "cpu"):
        pass
