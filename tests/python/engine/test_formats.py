"""Quantized checkpoints as their own tools write them (tests/formats), from the config to the logprobs."""

import shutil
from pathlib import Path

import pytest
import torch
from ampflash import _native
from dflash_reference import BLOCK, Reference, random_weights
from draft_checks import assert_drafts_match
from driver import generate, spec_of, started
from quantized_models import as_fp8_blocks, as_int4, quantization_config
from random_drafters import HIDDEN, TAPS, VARIANTS, save_drafter
from random_models import gemma, random_prompt, save
from safetensors.torch import load_file, save_file

FORMATS = Path(__file__).parents[2] / "formats"
NAMES = sorted(path.parent.name for path in FORMATS.glob("*/expected.safetensors"))


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_are_those_of_the_tools_dequantized_weights(device, name):
    expected = load_file(FORMATS / name / "expected.safetensors")
    for ranks in (1, 2):
        with started(FORMATS / name, device, ranks=ranks, max_model_len=128, max_num_seqs=1) as engine:
            for length, exact in zip(expected["lengths"], expected["logprobs"], strict=True):
                top = generate(engine, expected["prompt"][:length].tolist(), 1, top_logprobs=20).tokens[0].top
                error = max(abs(logprob - exact[token]) for token, logprob in top)
                assert error <= 2 * expected["bf16_error"] < 0.25


@pytest.mark.parametrize("name", NAMES)
def test_the_config_alone_gives_the_size_of_the_weights(name):
    stored_size, planned = (
        _native.plan(spec_of(FORMATS / name, "cpu", load_format=source)).weight_bytes for source in ("auto", "dummy")
    )
    assert planned == stored_size


@pytest.mark.parametrize("name", ["ct-mixed", "gptq-int8-act-order"])
def test_random_weights_give_finite_logprobs(device, name):
    with started(FORMATS / name, device, ranks=2, load_format="dummy", max_model_len=128, max_num_seqs=1) as engine:
        assert all(-20 < token.logprob < 0 for token in generate(engine, [3, 4, 5], 2, top_logprobs=1).tokens)


EMBEDDING, DOWN = "model.embed_tokens", "model.layers.0.mlp.down_proj"
FP8_EMBEDDING = {
    f"{EMBEDDING}.weight": torch.ones(32, 64).to(torch.float8_e4m3fn),
    f"{EMBEDDING}.weight_scale": torch.ones(32, 1),
}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq-v2-act-order", {f"{DOWN}.g_idx": None}, f"no tensor {DOWN}.g_idx"),
        ("ct-mixed", {f"{DOWN}.weight_zero_point": None}, f"no tensor {DOWN}.weight_zero_point"),
        ("ct-fp8", {f"{DOWN}.weight_scale": None}, f"no tensor {DOWN}.weight_scale"),
        ("ct-fp8", FP8_EMBEDDING, f"{EMBEDDING} is quantized"),
        ("fp8-blocks", {f"{DOWN}.weight_scale_inv": torch.ones(3, 2)}, "weight_scale_inv has the shape"),
        ("fp8-blocks", {f"{DOWN}.weight_scale_inv": torch.ones(2, 3, dtype=torch.uint8)}, "unsupported type U8"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(tmp_path, name, changes, message):
    shutil.copy(FORMATS / name / "config.json", tmp_path)
    tensors = load_file(FORMATS / name / "model.safetensors") | changes
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, tmp_path / "model.safetensors")
    with pytest.raises(_native.Error, match=message):
        _native.plan(spec_of(tmp_path, "cpu"))


@pytest.mark.parametrize(
    ("quantize", "settings"),
    [
        (as_int4, quantization_config("compressed-tensors", 32, symmetric=True)),
        (as_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    ],
    ids=["int4", "fp8"],
)
def test_a_quantized_drafter_drafts_as_its_expanded_values(tmp_path, device, quantize, settings):
    model = gemma(layer_types=["sliding_attention"] * 3 + ["full_attention"])
    config, meaning = VARIANTS["z-lab"]
    weights = random_weights(HIDDEN, len(TAPS), 2)
    tensors = {name: tensor for name, tensor in weights.items() if tensor.ndim == 1}
    for name in sorted(weights.keys() - tensors.keys()):
        parts, weights[name] = quantize(*weights[name].shape)
        tensors |= {name.removesuffix("weight") + suffix: part.contiguous() for suffix, part in parts.items()}
    target = save(model, tmp_path / "target")
    save_drafter(tmp_path, config | {"quantization_config": settings}, tensors)
    prompt = random_prompt(20)
    for ranks in (1, 2):
        with started(target, device, drafter=tmp_path, ranks=ranks) as engine:
            reply = generate(engine, prompt, 3, trace_drafts=True)
        assert {len(event.drafts) for event in reply.rounds} == {BLOCK - 1}
        assert_drafts_match(Reference(weights, TAPS, **meaning), model, prompt, reply)
