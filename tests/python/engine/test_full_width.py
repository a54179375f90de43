"""A few layers at the released models' full width, against transformers. These tests need a large card."""

import pytest
import torch
from ampflash import _native
from driver import generate, started
from qwen3_5_models import FULL, LINEAR, qwen3_5
from random_models import assert_as_close_as_bf16, gemma, random_prompt, save


def assert_a_long_prompt_matches(model, folder, device):
    save(model, folder)
    prompt = random_prompt(1500, model.config.vocab_size)
    for ranks in (1, 2):
        with started(folder, device, ranks=ranks, max_num_seqs=1, max_num_batched_tokens=1100) as engine:
            reply = generate(engine, prompt, 40, top_logprobs=20)
        assert_as_close_as_bf16(model, prompt, reply)


def test_the_31b_s_full_width_matches_transformers_past_the_window(tmp_path, device):
    if device == "cpu" or _native.free_bytes(0) < 35e9:
        pytest.skip("3 billion parameters in fp32, and a copy of them, need a large card")
    with torch.device("cuda"):
        model = gemma(
            vocab_size=16384,
            hidden_size=5376,
            intermediate_size=21504,
            num_attention_heads=32,
            num_key_value_heads=16,
            num_global_key_value_heads=4,
            layer_types=["sliding_attention"] * 5 + ["full_attention"],
            sliding_window=1024,
        )
    assert_a_long_prompt_matches(model, tmp_path, device)


def test_the_27b_s_full_width_matches_transformers(tmp_path, device):
    if device == "cpu" or _native.free_bytes(0) < 25e9:
        pytest.skip("1.7 billion parameters in fp32, and copies of them, need a large card")
    with torch.device("cuda"):
        model = qwen3_5(
            vocab_size=16384,
            hidden_size=5120,
            intermediate_size=17408,
            layer_types=[LINEAR, LINEAR, LINEAR, FULL],
            num_attention_heads=24,
            num_key_value_heads=4,
            linear_num_key_heads=16,
            linear_num_value_heads=48,
            rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        )
    assert_a_long_prompt_matches(model, tmp_path, device)
