"""Compares Qwen3.5's hybrid of Gated DeltaNet and gated attention with transformers."""

import json
from dataclasses import replace

import pytest
import torch
from ampflash.specs import AutotuneSpec
from dflash_reference import random_weights
from driver import generate, generate_together, one_by_one, request, running, spec_of, started
from quantized_models import as_fp8_blocks, save_quantized
from qwen3_5_models import FULL, LINEAR, qwen3_5
from random_drafters import TAPS, save_drafter, zlab
from random_models import assert_as_close_as_bf16, logprobs_of, random_prompt, save
from safetensors.torch import save_file

FEW_TOKENS = 8  # with so small a vocabulary, a random drafter's trees are often partly right
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = qwen3_5()
    return model, save(model, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    """A target of FEW_TOKENS tokens, its folder, and the folder of a random DFlash drafter."""
    model = qwen3_5(vocab_size=FEW_TOKENS)
    hidden = model.config.hidden_size
    config = zlab(hidden_size=hidden, vocab_size=FEW_TOKENS)
    drafter = save_drafter(tmp_path_factory.mktemp("drafter"), config, random_weights(hidden, len(TAPS), 2))
    return model, save(model, tmp_path_factory.mktemp("target")), drafter


def mean_error(model, prompt, reply):
    """The mean error of the reply's top logprobs. In bf16 it is about 0.01."""
    found = torch.tensor([[logprob for _, logprob in token.top] for token in reply.tokens])
    return (found - logprobs_of(model, prompt, reply)).abs().mean()


def test_logprobs_match_transformers_in_chunks_and_on_two_ranks(target, device):
    model, folder = target
    prompt = random_prompt(300)
    for ranks, chunk in ((1, 2048), (2, 2048), (2, 67), (1, 5)):
        with started(folder, device, ranks=ranks, max_num_batched_tokens=chunk) as engine:
            length = 300 if chunk > 5 else 23
            assert_as_close_as_bf16(model, prompt[:length], generate(engine, prompt[:length], 20, top_logprobs=20))


def test_four_ranks_and_yarn_match_transformers(tmp_path, device):
    """YaRN scales only the dimensions that RoPE rotates. Like the smallest releases, this model ties its head."""
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    model = qwen3_5(layer_types=[LINEAR, FULL], rope_parameters=YARN, tie_word_embeddings=True, **heads)
    prompt = random_prompt(60)
    with started(save(model, tmp_path), device, ranks=4) as engine:
        assert_as_close_as_bf16(model, prompt, generate(engine, prompt, 8, top_logprobs=20))


def test_each_sequence_of_a_batch_has_its_own_state(target, device):
    """The prompts share prefill steps, two are shorter than the convolution, and later ones reuse freed states."""
    model, folder = target
    prompts = [random_prompt(length, seed=length) for length in (70, 1, 33, 2, 9)]
    with started(folder, device, max_num_seqs=3) as engine:
        replies = generate_together(engine, [request(each, 6 + len(each) % 7, top_logprobs=20) for each in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_as_close_as_bf16(model, prompt, reply)


@pytest.mark.parametrize(("cache", "allowed"), [("int8_per_token_head", 0.02), ("int4_per_token_head", 0.06)])
def test_quantized_caches_stay_close(target, device, cache, allowed):
    """A 4-bit cache rotates the values, which must be undone before the output gate."""
    model, folder = target
    prompt = random_prompt(60)
    with started(folder, device, kv_cache_dtype=cache) as engine:
        reply = generate(engine, prompt, 8, top_logprobs=20)
    assert mean_error(model, prompt, reply) < allowed


@pytest.mark.parametrize("ranks", [1, 2])
def test_partly_accepted_trees_leave_the_right_state(drafted, device, ranks):
    model, folder, drafter = drafted
    prompts = [random_prompt(length, FEW_TOKENS) for length in (20, 9)]
    settings = {"temperature": 1.0, "seed": 1, "tree_rows": 24, "top_logprobs": FEW_TOKENS}
    with started(folder, device, ranks=ranks, drafter={"model": str(drafter)}) as engine:
        replies = generate_together(engine, [request(prompt, 36, **settings) for prompt in prompts])
    assert {0, 1, 2} <= {count for reply in replies for count in reply.accepted}
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_as_close_as_bf16(model, prompt, reply)


def test_chains_equal_no_drafter_bit_for_bit(drafted, device):
    _, folder, drafter = drafted
    requests = [request(random_prompt(11, FEW_TOKENS), 40, temperature=1.0, seed=seed) for seed in range(2)]
    with started(folder, device) as engine:
        wanted = [reply.exact for reply in one_by_one(engine, requests)]
    for chains in (drafter, {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}):
        with started(folder, device, drafter=chains) as engine:
            replies = generate_together(engine, requests)
        assert any(0 < event.accepted < event.drafted for reply in replies for event in reply.rounds)
        assert [reply.exact for reply in replies] == wanted


def test_the_next_turn_is_right_after_a_stop_inside_a_round(drafted, device):
    """The device accepts drafts past the stop token, and runs one more round before the host sees the stop."""
    model, folder, drafter = drafted
    stops_inside_a_round = 0
    with started(folder, device, drafter={"model": str(drafter)}, enable_prefix_caching=True) as engine:
        for seed in range(3):
            prompt = random_prompt(70, FEW_TOKENS, seed)
            settings = {"temperature": 1.0, "seed": seed, "tree_rows": 24, "min_tokens": 6, "stop_tokens": (5, 6, 7)}
            first = generate(engine, prompt, 200, **settings)
            stops_inside_a_round += first.accepted[-1] == len(first.rounds[-1].tokens)  # the stop token was a draft
            history = [*prompt, *first.ids, 1, 2]
            second = generate(engine, history, 6, top_logprobs=FEW_TOKENS, max_drafts=0)
            assert second.events[0].cached_tokens > len(prompt)
            assert_as_close_as_bf16(model, history, second)
    assert stops_inside_a_round > 0


def test_scales_of_both_signs_work_with_int8_activations(tmp_path, device):
    """Half of AutoRound's scales are negative. A and B stay in 16 bits, as in the released checkpoints."""
    model = qwen3_5(layer_types=[LINEAR, FULL])
    save_quantized(model, tmp_path, "auto_round:auto_gptq", 128, symmetric=True)
    prompt = random_prompt(80)
    with started(tmp_path, device) as engine:
        assert_as_close_as_bf16(model, prompt, generate(engine, prompt, 8, top_logprobs=20))
    with started(tmp_path, device, prefill_arithmetic="int8", decode_arithmetic="int8") as engine:
        assert mean_error(model, prompt, generate(engine, prompt, 8, top_logprobs=20)) < 0.06


def test_autotuning_s_checks_see_int8_s_error_and_not_a_stale_state(tmp_path, device):
    """Each check reads the same text again, so a recurrent state that was left over would show as a large KL."""
    save_quantized(qwen3_5(layer_types=[LINEAR, FULL]), tmp_path, "auto_round:auto_gptq", 128, symmetric=True)
    checks = AutotuneSpec(only_checks=True, prompts=(tuple(random_prompt(40)),))
    with running(replace(spec_of(tmp_path, device), autotune=checks)) as engine:
        found = [value for name, value in engine.measurements.items() if "KL with int8" in name]
    assert len(found) == 3
    assert all(0 < divergence < 0.005 for divergence in found)


def test_fp8_blocks_with_a_quantized_head_under_the_released_names(tmp_path, device):
    """Reordering a head's dimensions for partial RoPE cuts through FP8's blocks of 128 outputs."""
    model = qwen3_5(layer_types=[LINEAR, FULL])
    save(model, tmp_path)
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if name.endswith(("_proj", "_qkv", "_z", "lm_head")):
            parts, module.weight.data = as_fp8_blocks(*module.weight.shape)
            tensors |= {f"{name}.{suffix}": part for suffix, part in parts.items()}
    tensors = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}
    save_file(tensors | {"mtp.fc.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    config = {"model_type": "qwen3_5", "text_config": model.config.to_dict()}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    prompt = random_prompt(40)
    with started(tmp_path, device, ranks=2) as engine:
        assert_as_close_as_bf16(model, prompt, generate(engine, prompt, 8, top_logprobs=20))
