"""The 4-bit KV cache, and the layers that are left out of a quantized cache."""

import pytest
from ampflash import _native
from ampflash.errors import StartupError
from driver import MINIATURE_STOPS, generate, running, spec_of, started
from miniature_cases import ALWAYS_DRAFTS, TEXT_CASES, answers, full_chains
from random_drafters import MANY, assistant, set_up
from random_models import plain, random_prompt, save
from seeing_model import picture, prompt_with, seeing_gemma

INT4 = "int4_per_token_head"


@pytest.mark.parametrize("target", ["target-autoround", "target-compressed"])
def test_the_recall_cases_hold_in_4_bits(miniature, expected, device, target):
    """The facts to recall lie outside the sliding window, so only the 4-bit global layers can see them."""
    cases = [case for name, case in expected.items() if name.startswith("recall")]
    assert len(cases) >= 2
    with started(miniature / target, device, kv_cache_dtype=INT4) as engine:
        for case in cases:
            reply = generate(engine, case["prompt_token_ids"], case["max_tokens"], stop_tokens=MINIATURE_STOPS)
            assert reply.ids == case["targets"][target]["token_ids"], case["name"]


def distance(reference, found):
    """The mean difference between two lists of top tokens, over the tokens that both hold."""
    found = dict(found)
    differences = [abs(value - found[token]) for token, value in reference if token in found]
    assert len(differences) >= len(reference) / 2
    return sum(differences) / len(differences)


def with_each_cache(measure, model, device, **options):
    for cache in ("auto", "int8_per_token_head", INT4):
        with running(spec := spec_of(model, device, kv_cache_dtype=cache, **options)) as engine:
            yield measure(spec, engine)


def assert_close_to_16_bits(results, bound):
    """Rounding to 4 bits changes keys and values by 7%. A missing rotation would change them by 140%."""
    in_16, in_8, in_4 = results
    assert 0 < distance(in_16, in_8) < min(bound, 0.05)
    assert 0 < distance(in_16, in_4) < bound
    assert in_4 != in_8


def test_the_assistant_reads_the_target_s_rotated_cache(tmp_path, device):
    def first_draft(_, engine):
        reply = generate(engine, random_prompt(70, MANY), 2, allowed_tokens=(9,), trace_drafts=True)
        return reply.rounds[0].drafts[0].top

    assert_close_to_16_bits(with_each_cache(first_draft, device=device, **set_up(tmp_path, assistant, MANY)[2]), 0.05)


@pytest.mark.parametrize("name", ["drafter-zlab", "drafter-speculators"])
def test_a_drafter_with_a_4_bit_cache_keeps_its_acceptance(miniature, expected, device, name):
    """An int4 drafter gets a 4-bit KV cache when the target's cache is 8-bit."""
    options = {"drafter": full_chains(miniature, name), "kv_cache_dtype": "int8_per_token_head"} | ALWAYS_DRAFTS
    rounds, token_bytes = [], []
    for precision in ("stored", "int4"):
        with started(miniature / "target-autoround", device, drafter_precision=precision, **options) as engine:
            rounds.append(sum(len(reply.rounds) for reply in answers(engine, expected, TEXT_CASES)))
            token_bytes.append(engine.plan.round_bytes(4001) - engine.plan.round_bytes(4000))
    assert token_bytes[1] < token_bytes[0]
    assert rounds[1] <= 1.1 * rounds[0]


def test_an_image_in_a_rotated_cache(tmp_path, device):
    def first_token(spec, engine):
        prompt, images = prompt_with(spec, 50, picture(200, 200), 4)
        return generate(engine, prompt, 1, images=images, top_logprobs=20).tokens[0].top

    assert_close_to_16_bits(with_each_cache(first_token, save(seeing_gemma(), tmp_path), device), 0.03)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_model_of_global_layers_on_two_ranks(tmp_path, device, family):
    def first_token(_, engine):
        return generate(engine, random_prompt(70), 1, top_logprobs=20).tokens[0].top

    assert_close_to_16_bits(with_each_cache(first_token, save(plain(family), tmp_path), device, ranks=2), 0.3)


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
