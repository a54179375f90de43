"""Compares every int4 checkpoint format with transformers running the dequantized weights."""

import pytest
import torch
from ampflash import _native
from driver import generate, started
from quantized_models import AWQ_ORDER, packed, save_quantized
from random_models import assert_as_close_as_bf16, gemma, random_prompt
from safetensors.torch import save_file


def test_the_packer_gives_the_published_words():
    assert packed(torch.arange(8)[None]).item() == 0x76543210
    assert packed(torch.arange(8)[None], AWQ_ORDER).item() == 0x75316420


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
