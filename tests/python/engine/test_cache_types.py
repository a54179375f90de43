"""The 4-bit KV cache, and the layers that are left out of a quantized cache."""

import pytest
from ampflash import _native
from ampflash.errors import StartupError
from driver import MINIATURE_STOPS, generate, spec_of, started

INT4 = "int4_per_token_head"


@pytest.mark.parametrize("target", ["target-autoround", "target-compressed"])
def test_the_recall_cases_hold_in_4_bits(miniature, expected, device, target):
    """Only the global layers, which have the 4 bits, can see these answers."""
    cases = [case for name, case in expected.items() if name.startswith("recall")]
    assert len(cases) >= 2
    with started(miniature / target, device, kv_cache_dtype=INT4) as engine:
        for case in cases:
            reply = generate(engine, case["prompt_token_ids"], case["max_tokens"], stop_tokens=MINIATURE_STOPS)
            assert reply.ids == case["targets"][target]["token_ids"], case["name"]


@pytest.mark.parametrize(
    ("cache", "skipped", "sliding_bits", "global_bits"),
    [
        (INT4, [], 8, 4.5),
        (INT4, ["sliding_window"], 16, 4.5),
        ("fp8", ["sliding_window"], 16, 8),
        (INT4, ["2", "5"], 8, 16),
        ("auto", ["sliding_window"], 16, 16),
    ],
)
def test_the_bits_of_each_kind_of_layer(miniature, cache, skipped, sliding_bits, global_bits):
    spec = spec_of(miniature / "target-autoround", "cpu", kv_cache_dtype=cache, kv_cache_dtype_skip_layers=skipped)
    layers, plan = spec.target.decoder.layers, _native.plan(spec)

    def token_bytes(sliding, numbers, bits):
        heads = sum(layer.kv_heads for layer in layers if bool(layer.window) == sliding)
        return heads * (numbers * bits / 8 + (8 if bits == 8 else 0))  # 8 bits come with two float32 scales

    sliding, whole = token_bytes(True, 256 + 256, sliding_bits), token_bytes(False, 512 + 128, global_bits)
    assert plan.round_bytes(1001) - plan.round_bytes(1000) == whole
    assert plan.round_bytes(2) - plan.round_bytes(1) == whole + sliding


def test_with_every_layer_skipped_the_answer_is_that_of_16_bits(miniature, expected, device):
    replies = []
    for options in ({}, {"kv_cache_dtype": INT4, "kv_cache_dtype_skip_layers": ["sliding_window", "2", "5"]}):
        with started(miniature / "target-autoround", device, **options) as engine:
            replies.append(generate(engine, expected["code"]["prompt_token_ids"], 8).exact)
    assert replies[0] == replies[1]


@pytest.mark.parametrize("name", ["6", "-1", "0,1", "full_attention"])
def test_a_layer_that_cannot_be_skipped(miniature, name):
    with pytest.raises(StartupError, match=f"from 0 to 5.*'{name}'"):
        spec_of(miniature / "target-autoround", "cpu", kv_cache_dtype=INT4, kv_cache_dtype_skip_layers=[name])
