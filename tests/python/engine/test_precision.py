"""The options that keep weights or the cache in fewer bits."""

import json
from dataclasses import replace

import pytest
from ampflash import _native
from ampflash.options import EngineOptions
from ampflash.startup.configure import configure
from ampflash.startup.precision import with_precisions
from driver import spec_of, started
from miniature_cases import ALWAYS_DRAFTS, TEXT_CASES, answers, full_chains

ROUNDED_DRAFTER = {"drafter_precision": "int4", "drafter_head_precision": "int4"}
CACHES = ["int8_per_token_head", "fp8", "int4_per_token_head"]
LARGE_TABLE = {"text_config": {"vocab_size": 262144, "hidden_size": 5376}}  # Gemma-4-31B's sizes


def precisions(spec):
    return spec.target.table_precision, spec.drafter.decoder.precision, spec.drafter.head_precision


def config_copy(source, folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_bytes()) | changes))
    return folder


def test_auto_rounds_a_large_table_of_layer_inputs_only_on_a_card(miniature):
    spec = spec_of(miniature / "target-autoround", "cpu")
    spec = replace(spec, target=replace(spec.target, decoder=replace(spec.target.decoder, layer_input_size=2**15)))
    cases = (((0,), "auto"), ((0,), "stored"), ((-1,), "auto"))
    found = [
        with_precisions(replace(spec, devices=devices), EngineOptions(model="m", embedding_precision=choice))
        for devices, choice in cases
    ]
    assert [each.target.table_precision for each in found] == ["int8", "stored", "stored"]


def test_auto_rounds_only_a_large_int4_model(miniature, tmp_path):
    int4 = miniature / "target-autoround"
    unquantized = config_copy(int4, tmp_path / "unquantized", quantization_config=None)
    drafter = config_copy(miniature / "drafter-zlab", tmp_path / "drafter", **LARGE_TABLE["text_config"])
    large = {"load_format": "dummy", "hf_overrides": LARGE_TABLE, "speculative_config": {"model": str(drafter)}}

    def configured(model, card=0, **options):
        return configure(EngineOptions(model=str(model), **large | options), (card,)).spec

    rounded = configured(int4)
    assert (precisions(rounded), rounded.cache_precision) == (("int8", "int4", "int4"), "bf16")
    assert rounded.target.head_in_halves
    assert rounded.autotune.checks_tables
    named = configured(int4, embedding_precision="int8")
    assert not named.target.head_in_halves
    assert not named.autotune.checks_tables
    assert precisions(configured(unquantized)) == ("stored",) * 3
    assert precisions(configured(int4, card=-1)) == ("stored", "int4", "int4")  # a CPU checks nothing
    assert precisions(spec_of(int4, "cpu", drafter=full_chains(miniature))) == ("stored",) * 3
    for place, flag in enumerate(("embedding_precision", "drafter_precision", "drafter_head_precision")):
        wanted = ["stored" if index == place else each for index, each in enumerate(precisions(rounded))]
        assert list(precisions(configured(int4, **{flag: "stored"}))) == wanted


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "option",
    [
        *({"embedding_precision": each} for each in ("int8", "int4x2")),
        *({"kv_cache_dtype": cache} for cache in CACHES),
        ROUNDED_DRAFTER,
    ],
    ids=lambda option: "-".join(option.values()),
)
def test_each_option_keeps_the_text(miniature, expected, device, option, ranks):
    target = miniature / "target-autoround"
    with started(target, device, ranks=ranks, drafter=full_chains(miniature), **option, **ALWAYS_DRAFTS) as engine:
        replies = answers(engine, expected, TEXT_CASES)
    for name, reply in zip(TEXT_CASES, replies, strict=True):
        assert reply.ids == expected[name]["targets"]["target-autoround"]["token_ids"][:40], name
    assert sum(sum(reply.accepted) for reply in replies) > sum(len(reply.rounds) for reply in replies)


@pytest.mark.parametrize("name", ["drafter-zlab", "drafter-speculators"])
def test_a_rounded_drafter_changes_no_answer_and_little_acceptance(miniature, expected, device, name):
    runs = []
    for option in (ALWAYS_DRAFTS, ALWAYS_DRAFTS | ROUNDED_DRAFTER):
        with started(miniature / "target-autoround", device, drafter=full_chains(miniature, name), **option) as engine:
            runs.append(answers(engine, expected, TEXT_CASES, trace_drafts=True))
    stored, rounded = runs
    assert [reply.exact for reply in rounded] == [reply.exact for reply in stored]
    assert rounded[0].rounds[0].drafts[0].top != stored[0].rounds[0].drafts[0].top
    assert sum(len(reply.rounds) for reply in rounded) <= 1.1 * sum(len(reply.rounds) for reply in stored)


@pytest.fixture(scope="module")
def stored_answer(miniature, expected, device):
    with started(miniature / "target-autoround", device) as engine:
        return answers(engine, expected, ["code"])[0].exact


@pytest.mark.parametrize(
    "option",
    [{"embedding_precision": "int8"}, *({"kv_cache_dtype": cache} for cache in CACHES)],
    ids=lambda option: "-".join(option.values()),
)
def test_speculation_stays_exact_on_a_rounded_target(miniature, expected, device, stored_answer, option):
    runs = []
    for drafter in (None, full_chains(miniature)):
        with started(miniature / "target-autoround", device, drafter=drafter, **option) as engine:
            replies = answers(engine, expected, ["code"])
            replies += answers(engine, expected, ["repeat-past-window"], temperature=1.0, seed=5)
        runs.append([reply.exact for reply in replies])
    assert runs[0] == runs[1]
    assert all(sum(reply.accepted) > 0 for reply in replies)
    assert runs[0][0] != stored_answer  # the option is in effect


@pytest.mark.parametrize("cache", CACHES[:2])
def test_capacity_follows_the_bytes_of_a_token(miniature, cache):
    """With only global layers, capacity in tokens must equal the cache's bytes divided by the bytes per token."""
    overrides = {"text_config": {"layer_types": ["full_attention"] * 6, "max_position_embeddings": 2**20}}
    options = {"load_format": "dummy", "hf_overrides": overrides, "kv_cache_memory_bytes": 2**28}
    spec = spec_of(miniature / "target-autoround", "cpu", kv_cache_dtype=cache, **options)
    heads = sum(layer.kv_heads for layer in spec.target.decoder.layers)
    values = 512 + 128  # a value, plus the key's RoPE dimensions; 8-bit caches add two float32 scales
    for each, head_bytes in ((replace(spec, cache_precision="bf16"), 2 * values), (spec, values + 8)):
        assert _native.plan(each).cache_tokens == pytest.approx(2**28 / (heads * head_bytes), abs=64)


@pytest.mark.parametrize("sampler", [{}, {"temperature": 1.0, "top_k": 64, "seed": 3}, {"temperature": 1.0, "seed": 3}])
def test_a_head_in_halves_samples_as_if_every_logit_were_refined(miniature, expected, device, sampler):
    options = {"drafter": full_chains(miniature), "embedding_precision": "int4x2"}
    with started(miniature / "target-autoround", device, **options) as engine:
        in_full = answers(engine, expected, TEXT_CASES, top_logprobs=1, **sampler)
        drafted = answers(engine, expected, TEXT_CASES, top_logprobs=0, **sampler)
        undrafted = answers(engine, expected, TEXT_CASES, top_logprobs=0, max_drafts=0, **sampler)
    assert [reply.ids for reply in drafted] == [reply.ids for reply in in_full] == [reply.ids for reply in undrafted]
