"""Autotuning picks a lower precision only if it stays close to bf16 on the model's replies, and caches its results."""

import json
import logging
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from ampflash import _native
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.specs import AutotuneSpec
from ampflash.startup.autotune import start_engine, with_autotune_prompts
from ampflash.startup.autotune_cache import keep_measurements, measurements_path, read_measurements
from ampflash.startup.prepare import prepare
from driver import MINIATURE_STOPS, generate, running, spec_of
from quantized_models import save_quantized
from qwen3_5_models import FULL, LINEAR, qwen3_5
from random_models import random_prompt
from safetensors.torch import load_file, save_file

PLAIN_ATTENTION = "bf16 scores and fp32 value sums"
FP16_SUMS = "bf16 scores and fp16 value sums"
TABLES = "tables: excess KL"
PASSES = ("rounds", "prefill")
DECODER = "model.language_model."


def timings(fp16_sums=1.0, **seconds):
    """Fake autotuning measurements, in which each precision's matmuls take the given time."""
    matmuls = {
        f"{name}: seconds for {rows} rows of {arithmetic} matmuls": time
        for name, counts in (("rounds", (1, 16, 32)), ("prefill", (1024,)))
        for rows in counts
        for arithmetic, time in (dict.fromkeys(("bf16", "fp16", "int8", "int8_per_token"), 1.0) | seconds).items()
    }
    kinds = {PLAIN_ATTENTION: 1.0, FP16_SUMS: fp16_sums}
    return matmuls | {
        f"{name}: seconds for attention with {kind}": time for name in PASSES for kind, time in kinds.items()
    }


def divergence(name, arithmetic):
    if arithmetic in ("bf16", "error"):
        return f"{name}: KL of bf16 against bf16{', standard error' * (arithmetic == 'error')}"
    return f"{name}: KL with {arithmetic} matmuls, {PLAIN_ATTENTION}"


def tuned(spec, **fields):
    return replace(spec, autotune=replace(spec.autotune, **fields))


@pytest.fixture
def checked(miniature, expected, device):
    """Returns a function that builds a model's spec, with all precisions left to autotuning."""
    short, long = (tuple(expected[name]["prompt_token_ids"]) for name in ("code", "recall-500"))
    texts = {"prompts": (short,), "long_prompts": (long,), "stop_tokens": MINIATURE_STOPS}
    autotune = AutotuneSpec(rounds="auto", prefill="auto", **texts)
    return lambda model=miniature / "target-autoround", **options: replace(
        spec_of(model, device, **options), autotune=autotune
    )


@pytest.fixture
def planted(miniature, tmp_path):
    """Returns a function that copies the test model, with an untied LM head, and lets `change` edit its tensors."""

    def copy(change):
        folder = shutil.copytree(miniature / "target-autoround", tmp_path / change.__name__)
        tensors = load_file(folder / "model.safetensors")
        tensors["lm_head.weight"] = tensors[f"{DECODER}embed_tokens.weight"].clone()
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        config = folder / "config.json"
        config.write_text(config.read_text().replace('"tie_word_embeddings": true', '"tie_word_embeddings": false'))
        return folder

    return copy


def outliers_in_activations(tensors):
    """Adds one huge activation to each group of every MLP's input. Its weights are zero, so only int8 suffers."""
    for name, tensor in tensors.items():
        if name.endswith("pre_feedforward_layernorm.weight"):
            tensor[::128] *= 2048
        elif name.endswith(("gate_proj.qweight", "up_proj.qweight")):
            tensor[::16] = tensor[::16] & ~15 | 8


def outliers_in_head(tensors, steps=1024):
    """Adds one huge weight to each group of the LM head. Its input is zero, so it matters only when quantized."""
    head = tensors["lm_head.weight"]
    head[:, ::128] = steps * head.std()
    tensors[f"{DECODER}norm.weight"][::128] = 0


def outliers_in_embedding(tensors):
    """Adds one huge value to each group of the embedding, and changes the norms' weights to cancel its effect."""
    embedding = tensors[f"{DECODER}embed_tokens.weight"]
    embedding[:, ::128] = 256 * embedding.std()
    for name, tensor in tensors.items():
        if name.endswith(("input_layernorm.weight", "pre_feedforward_layernorm.weight", f"{DECODER}norm.weight")):
            tensor *= 16
            tensor[::128] = 0


@pytest.mark.parametrize(
    ("seconds", "divergences", "chosen"),
    [
        ({"fp16": 0.6, "int8": 0.4}, {"fp16": 0.001, "int8": 0.009}, ("int8", "int8")),
        ({"fp16": 0.6, "int8": 0.58}, {"fp16": 0.001, "int8": 0.0}, ("fp16", "fp16")),
        ({"int8": 0.4, "int8_per_token": 0.3}, {"int8": 0.0, "int8_per_token": 0.009}, ("int8", "int8_per_token")),
        ({"int8": 0.4, "int8_per_token": 0.3}, {"int8": 0.0, "int8_per_token": 0.5}, ("int8", "int8")),
        ({"fp16": 0.6, "int8": 0.4}, {"fp16": 0.001, "int8": 0.011}, ("fp16", "fp16")),
        ({"fp16": 0.6, "int8": 0.4}, {"bf16": 0.03, "fp16": 0.031, "int8": 0.039}, ("int8", "int8")),
        ({"fp16": 0.6, "int8": 0.4}, {"bf16": 0.03, "fp16": 0.031, "int8": 0.041}, ("fp16", "fp16")),
        ({"fp16": 0.6, "int8": 0.4}, {"fp16": float("nan"), "int8": 0.5}, (None, None)),
        ({"fp16": 0.6, "int8": 0.4}, {"bf16": 0.1, "error": 0.005, "fp16": 0.12, "int8": 0.13}, ("fp16", "fp16")),
        ({"fp16": 0.6, "int8": 0.4}, {"bf16": 0.1, "error": 0.1, "fp16": 0.12, "int8": 0.15}, ("fp16", "fp16")),
        ({"fp16": 0.6, "int8": 0.4}, {"bf16": 3.0, "fp16": 3.0, "int8": 3.0}, (None, None)),
        ({"fp16": 0.98, "int8": 1.2}, {"fp16": 0.0, "int8": 0.0}, (None, None)),
    ],
)
def test_the_fastest_arithmetic_within_the_limit_is_taken(checked, seconds, divergences, chosen):
    divergences = {"bf16": 0, "error": 0} | divergences
    known = {divergence(name, kind): value for name in PASSES for kind, value in divergences.items()}
    with running(tuned(checked(), known=known | timings(**seconds))) as engine:
        assert engine.shortcuts == tuple(name and f"{name} matmuls, {PLAIN_ATTENTION}" for name in chosen)


def test_weights_with_outliers_that_ruin_int8_are_turned_down(checked, planted):
    known = timings(int8=0.4, int8_per_token=0.3)
    with running(tuned(checked(), known=known)) as engine:
        assert [each.split()[0] for each in engine.shortcuts] == ["int8", "int8_per_token"]
    with running(tuned(checked(planted(outliers_in_activations)), known=known)) as engine:
        assert engine.shortcuts == (None, None)
        for name in PASSES:
            assert engine.measurements[divergence(name, "int8")] > 0.1
            assert engine.measurements[divergence(name, "bf16")] < 0.002


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_divergence_is_that_of_the_logprobs_of_the_models_own_reply(checked, device, ranks):
    """Compares autotuning's KL divergence with a lower bound that is computed from the top 20 logprobs."""
    if device == "cuda":
        pytest.skip("a card rounds a request's prefill differently from autotuning's, and so samples another reply")
    spec = tuned(checked(ranks=ranks), stop_tokens=())
    with running(tuned(spec, known=timings(int8=0.1))) as engine:
        found = engine.measurements[divergence("prefill", "int8")]

    (prompt,) = spec.autotune.prompts
    with running(replace(spec, autotune=AutotuneSpec())) as engine:
        reply = generate(engine, prompt, 96, temperature=1.0, top_k=64, top_p=0.95, seed=0, top_logprobs=20)
    with running(replace(spec, autotune=AutotuneSpec(prefill="int8"))) as engine:
        scored = generate(engine, (*prompt, *reply.ids), 1, prompt_logprobs=20).prompt_logprobs[-96:]
    bound = 0
    for exact, rough in zip(reply.tokens, scored, strict=True):
        tops = dict(exact.top), dict(rough.top)
        p, q = (torch.tensor([top[token] for token in tops[0] if token in tops[1]]).double().exp() for top in tops)
        p, q = (torch.cat([each, (1 - each.sum()).clamp(min=1e-7)[None]]) for each in (p, q))
        bound += (p * (p / q).log()).sum().item() / len(scored)
    assert 0 < 0.7 * bound < found < 2 * bound


def test_the_divergence_on_a_certain_reply_is_that_of_its_tokens(checked, planted, expected):
    """The model is sure of this reply, so a request samples the same one as autotuning does, even on a card."""
    prompt = tuple(expected["repeat-past-window"]["prompt_token_ids"])
    spec = tuned(checked(planted(outliers_in_activations)), rounds="bf16", prompts=(prompt,), known=timings(int8=0.1))
    with running(spec) as engine:
        found = engine.measurements[divergence("prefill", "int8")]
        reply = generate(engine, prompt, 96, top_logprobs=1)
    assert sum(token.logprob for token in reply.tokens) > -1
    with running(replace(spec, autotune=AutotuneSpec(prefill="int8"))) as engine:
        scored = generate(engine, (*prompt, *reply.ids), 1, prompt_logprobs=0).prompt_logprobs[-96:]
    assert found == pytest.approx(-sum(token.logprob for token in scored) / 96, rel=0.1)


def test_matmuls_that_fail_on_the_long_prompt_are_dropped(checked):
    known = timings(fp16=0.6, int8=0.4, fp16_sums=0.5) | {divergence("rounds", each): 0 for each in ("fp16", "int8")}
    known |= {f"rounds: KL at length of bf16 against bf16{part}": 0 for part in ("", ", standard error")}
    known[f"rounds: KL at length with int8 matmuls, {FP16_SUMS}"] = 5
    known[f"rounds: KL at length with fp16 matmuls, {FP16_SUMS}"] = 0
    for alone, chosen in ((0, f"int8 matmuls, {PLAIN_ATTENTION}"), (5, f"fp16 matmuls, {FP16_SUMS}")):
        known[f"rounds: KL at length with int8 matmuls, {PLAIN_ATTENTION}"] = alone
        with running(tuned(checked(), prefill="bf16", known=known)) as engine:
            assert engine.shortcuts[0] == chosen


def test_replies_do_not_depend_on_how_many_fit_at_once(checked, expected):
    prompts = tuple(tuple(expected[name]["prompt_token_ids"]) for name in ("code", "add-thinking"))
    found = []
    for max_num_seqs in (1, 2):
        spec = tuned(checked(max_num_seqs=max_num_seqs), prefill="bf16", prompts=prompts, known=timings(int8=0.1))
        with running(spec) as engine:
            found.append(engine.measurements[divergence("rounds", "int8")])
    assert found[0] == found[1] > 0


def test_replies_are_replayed_from_the_right_recurrent_state(tmp_path, device):
    """A state that was left at a reply's end would make int8 look far worse than it is."""
    model = qwen3_5(layer_types=[LINEAR, FULL], linear_num_value_heads=8)
    save_quantized(model, tmp_path, "auto_round:auto_gptq", 128, symmetric=True)
    prompts = (tuple(random_prompt(40, vocab_size=8)), tuple(random_prompt(5, vocab_size=8, seed=1)))
    autotune = AutotuneSpec(rounds="auto", prefill="auto", prompts=prompts, known=timings(int8=0.4))
    with running(replace(spec_of(tmp_path, device, max_model_len=256), autotune=autotune)) as engine:
        found = [engine.measurements[divergence(name, "int8")] for name in PASSES]
    assert max(found) < 0.002


def test_a_shortcut_in_attention_is_approved_only_on_the_long_prompt(checked):
    known = timings(fp16_sums=0.5)
    at_length = [f"{name}: KL at length with bf16 matmuls, {FP16_SUMS}" for name in PASSES]
    with running(tuned(checked(max_model_len=512), known=known)) as engine:
        assert engine.shortcuts == (None, None)
        assert not [name for name in engine.measurements if "KL" in name]
    with running(tuned(checked(), known=known)) as engine:
        assert engine.shortcuts == (f"bf16 matmuls, {FP16_SUMS}",) * 2
        assert [name for name in engine.measurements if "KL" in name] == sorted(at_length)
    with running(tuned(checked(), known=known | dict.fromkeys(at_length, 0.02), prefill="bf16")) as engine:
        assert engine.shortcuts == (None, None)
        assert engine.measurements["rounds: KL at length of bf16 against bf16"] < 0.002


def test_a_short_context_approves_nothing_and_records_no_divergence(checked):
    known = timings(int8=0.1)
    with running(tuned(checked(max_model_len=64), known=known)) as engine:
        assert engine.shortcuts == (None, None)
        assert not [name for name in engine.measurements if "KL" in name]


def test_random_weights_get_the_paths_that_any_real_ones_would(checked):
    spec = checked(load_format="dummy", embedding_precision="int4x2")
    known = timings(fp16=0.6, int8=0.4, fp16_sums=0.5)
    with running(tuned(spec, skips_checks=True, checks_tables=True, known=known)) as engine:
        assert engine.shortcuts == (f"fp16 matmuls, {FP16_SUMS}",) * 2
        assert not [name for name in engine.measurements if "KL" in name]


def test_fusing_is_timed_only_where_matmuls_can_fuse(checked, device):
    if device == "cpu":
        pytest.skip("the CPU fuses nothing")
    dummy = checked(load_format="dummy")
    unquantized = replace(dummy.target, checkpoint=replace(dummy.target.checkpoint, quantization=None))
    known = {f"rounds: seconds for {rows} rows of bf16 matmuls": 1.0 for rows in range(1, 129)}
    for spec in (checked(ranks=2), replace(dummy, target=unquantized)):
        with running(replace(spec, autotune=AutotuneSpec(known=known))) as engine:
            assert engine.measurements == known


def with_rounded_tables(spec):
    target = replace(spec.target, table_precision="int8", head_in_halves=True)
    return tuned(replace(spec, target=target), rounds="bf16", prefill="bf16", checks_tables=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_rounded_tables_that_pass_are_kept(checked, ranks):
    spec, engine = start_engine(with_rounded_tables(checked(ranks=ranks)))
    with closing(engine):
        assert spec.target.head_in_halves
        assert 0 < engine.measurements[TABLES] < 0.002


def test_the_cache_type_and_the_context_do_not_change_the_check_of_the_tables(checked, monkeypatch, tmp_path, caplog):
    found = []
    for index, options in enumerate(({}, {"kv_cache_dtype": "int4_per_token_head"}, {"max_model_len": 64})):
        monkeypatch.setenv("AMPFLASH_CACHE_ROOT", str(tmp_path / str(index)))
        spec = with_rounded_tables(checked(**options))
        with closing(start_engine(spec)[1]) as engine:
            found.append(engine.measurements[TABLES])
    assert found == [found[0]] * 3
    caplog.clear()
    with caplog.at_level(logging.INFO):
        start_engine(spec)[1].close()
    assert "16-bit KV cache first" not in caplog.text


@pytest.mark.parametrize("change", [outliers_in_head, outliers_in_embedding])
def test_rounded_tables_that_fail_stay_as_stored(checked, planted, change, caplog, monkeypatch):
    stored = tuned(checked(planted(change)), rounds="bf16", prefill="bf16")
    (prompt,) = stored.autotune.prompts
    with running(stored) as engine:
        wanted, plan = generate(engine, prompt, 8).exact, engine.plan
    spec, engine = start_engine(with_rounded_tables(stored))
    with closing(engine):
        assert (spec.target.table_precision, engine.plan.weight_bytes) == ("stored", plan.weight_bytes)
        assert generate(engine, prompt, 8).exact == wanted
    assert "--embedding-precision int4x2" in caplog.text

    loaded = []

    def without_room(spec):
        loaded.append(spec.target.table_precision)
        raise _native.OutOfMemory("the model does not fit")

    monkeypatch.setattr(_native, "Engine", without_room)
    with pytest.raises(StartupError, match=r"adds a KL of .* does not fit\. Or --embedding-precision int4x2"):
        start_engine(with_rounded_tables(stored))
    assert loaded == ["stored"]


def test_a_head_whose_coarse_half_misranks_gives_the_right_samples(planted, expected, device):
    model = planted(lambda tensors: outliers_in_head(tensors, steps=128))
    prompt = expected["code"]["prompt_token_ids"]
    with running(spec_of(model, device, embedding_precision="int4x2")) as engine:
        for sampler in ({}, {"temperature": 1.5, "top_k": 64, "seed": 3}):
            in_full, chosen = (generate(engine, prompt, 40, top_logprobs=count, **sampler) for count in (1, 0))
            assert chosen.ids == in_full.ids


def test_results_are_kept_for_the_next_start(checked, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("AMPFLASH_CACHE_ROOT", str(tmp_path))
    spec = tuned(checked(max_num_batched_tokens=32), prefill="bf16")
    start_engine(spec)[1].close()
    path = measurements_path(spec)
    assert list(tmp_path.glob("autotune/*")) == [path]
    assert "yardstick: seconds" in read_measurements(path)

    keep_measurements(path, timings(fp16=0.5) | {divergence("rounds", "fp16"): 0.002})
    with caplog.at_level(logging.INFO):
        start_engine(spec)[1].close()
    assert "0.0020" in caplog.text
    assert "--decode-arithmetic bf16" in caplog.text

    keep_measurements(path, dict.fromkeys([*timings(), "yardstick: seconds"], 1000.0))
    start_engine(spec)[1].close()
    assert max(read_measurements(path).values()) < 1000


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: text.replace("0.5", "0.0"),
        lambda text: text.replace("fp16", "int8"),
        lambda text: json.dumps(json.loads(text)["measurements"]),
        lambda text: "[" * 100_000,
        lambda text: "null",
    ],
)
def test_a_damaged_file_is_ignored(tmp_path, damage):
    path, measurements = tmp_path / "results.json", {divergence("rounds", "fp16"): 0.5}
    keep_measurements(path, measurements)
    assert read_measurements(path) == measurements
    path.write_text(damage(path.read_text()))
    assert read_measurements(path) == {}


def test_the_prompts_are_chat_turns_and_the_long_one_fills_8k(miniature):
    model = prepare(EngineOptions(model=str(miniature / "target-autoround"), device="cpu"))
    spec = with_autotune_prompts(tuned(model.spec, rounds="auto"), model.tokenizer, model.writer, ())
    (long,) = spec.autotune.long_prompts
    assert len(long) + 128 == 8192
    assert {(each[:2], each[-4:]) for each in spec.autotune.prompts} == {(long[:2], long[-4:])}
