"""Compares each supported architecture with transformers, including features that the miniature model lacks."""

from dataclasses import replace

import pytest
import torch
from ampflash import _native
from driver import generate, running, spec_of, started
from random_models import assert_as_close_as_bf16, gemma, plain, random_prompt, save, small_gemma

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {
    "gemma4": gemma,
    "gemma4 with its own values": lambda: gemma(attention_k_eq_v=False),
    "gemma4 E2B": small_gemma,
    "qwen3": lambda: plain("qwen3", head_dim=128, tie_word_embeddings=True),
    "qwen3 with yarn": lambda: plain("qwen3", rope_parameters=YARN),
    "llama": lambda: plain("llama", rope_parameters=LLAMA3_ROPE, num_attention_heads=12, num_key_value_heads=4),
}


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_match_transformers_in_chunks_and_on_any_ranks(tmp_path, device, name):
    model = MODELS[name]()
    save(model, tmp_path)
    prompt = random_prompt(150)
    for ranks, chunk in ((1, 2048), (2, 64), (4, 37)):
        with started(tmp_path, device, ranks=ranks, max_num_batched_tokens=chunk) as engine:
            assert_as_close_as_bf16(model, prompt, generate(engine, prompt, 30, top_logprobs=20))


def test_shared_keys_outlast_a_chunk_of_many_windows(tmp_path, device):
    """Layers that share a KV cache must work when a prefill chunk is much longer than the sliding window.

    The chunk's early keys then lie in temporary pages. The test also covers micro-batches and Gemma's K = V layers.
    """
    model = small_gemma(attention_k_eq_v=True, use_double_wide_mlp=False)
    prompt = random_prompt(300)
    with started(save(model, tmp_path), device, ranks=2) as engine:
        assert_as_close_as_bf16(model, prompt, generate(engine, prompt, 4, top_logprobs=20))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_wider_checkpoints_load(tmp_path, device, dtype):
    model = plain("llama")
    prompt = random_prompt(40)
    with started(save(model, tmp_path, dtype), device) as engine:
        assert_as_close_as_bf16(model, prompt, generate(engine, prompt, 10, top_logprobs=20))


@pytest.mark.parametrize("length", [25, 56, 57, 300])
def test_the_window_ends_exactly(tmp_path, device, length):
    """With a single layer, changing a token must affect the output exactly when that token is inside the window."""
    window = 24
    spec = spec_of(save(gemma(sliding_window=window), tmp_path), device)
    first_layer = replace(spec.target.decoder, layers=spec.target.decoder.layers[:1])
    with running(replace(spec, target=replace(spec.target, decoder=first_layer))) as engine:

        def outputs(changed_position):
            prompt = random_prompt(length)
            if changed_position is not None:
                prompt[changed_position] = 4
            # Force the first token, so that the second, which tests decoding, always has the same input.
            return generate(engine, prompt, 2, allowed_tokens=(7,)).exact

        prefilled, decoded = outputs(None)
        oldest_seen = length - window
        assert outputs(oldest_seen - 1) == [prefilled, decoded]
        assert outputs(oldest_seen)[0] != prefilled
        assert outputs(oldest_seen)[1] == decoded
        assert outputs(oldest_seen + 1)[1] != decoded


def test_the_embedding_scale_is_rounded_as_the_weights_are(tmp_path):
    save(gemma(), tmp_path)
    assert spec_of(tmp_path, "cpu").target.embedding_scale == 13.875  # the square root of 192 is 13.856


def test_a_head_that_is_a_copy_of_the_embedding_is_loaded_once(tmp_path):
    model = plain("llama")
    untied = _native.plan(spec_of(save(model, tmp_path), "cpu")).weight_bytes
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    assert untied - _native.plan(spec_of(save(model, tmp_path), "cpu")).weight_bytes == 1024 * 192 * 2
