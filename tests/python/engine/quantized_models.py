"""Random quantized weights, stored as each checkpoint format stores them."""

import json

import numpy as np
import torch
from random_models import save
from safetensors.torch import load_file, save_file

IN_ORDER = range(8)
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
FLOAT_MODULE = "model.layers.1.mlp.down_proj"


def packed(codes, order=IN_ORDER):
    """Packs 4-bit values into int32 words along the last axis."""
    nibbles = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 8)[..., order]
    return torch.from_numpy(np.bitwise_or.reduce(nibbles << np.arange(0, 32, 4, dtype=np.uint32), -1).view(np.int32))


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


def as_int4(outputs, inputs):
    codes, scales = torch.randint(16, (outputs, inputs)), (torch.randn(outputs, inputs // 32) * inputs**-0.5 / 5).half()
    expanded = scales.float().repeat_interleave(32, 1) * (codes - 8)
    return stored("compressed-tensors", codes, scales, None, symmetric=True), expanded


def as_fp8_blocks(outputs, inputs):
    """Random FP8 weights with 128 x 128 block scales. Returns the stored tensors and the dequantized matrix."""
    codes = (torch.randn(outputs, inputs) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-outputs // 128), -(-inputs // 128)) + 0.5) * inputs**-0.5 / 100
    expanded = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outputs, :inputs] * codes.float()
    return {"weight": codes, "weight_scale_inv": scales}, expanded
