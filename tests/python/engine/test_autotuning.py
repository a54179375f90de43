"""Autotuning picks a lower precision only if it stays close to bf16, and its results are cached."""

import json
import logging
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from ampflash.options import EngineOptions
from ampflash.specs import AutotuneSpec
from ampflash.startup.autotune import start_engine, with_autotune_text
from ampflash.startup.prepare import prepare
from driver import generate, running, spec_of

PLAIN_ATTENTION = "bf16 scores and fp32 value sums"


def timings(**seconds):
    """Fake autotuning measurements, in which each precision's matmuls take the given time."""
    matmuls = {
        f"{name}: seconds for {rows} rows of {arithmetic} matmuls": time
        for name, counts in (("rounds", (1, 16, 32)), ("prefill", (1024,)))
        for rows in counts
        for arithmetic, time in ({"int8": 1.0, "int8_per_token": 1.0} | seconds).items()
    }
    kinds = (PLAIN_ATTENTION, "bf16 scores and fp16 value sums")
    return matmuls | {
        f"{name}: seconds for attention with {kind}": 1.0 for name in ("rounds", "prefill") for kind in kinds
    }


def divergence(name, arithmetic):
    return f"{name}: KL with {arithmetic} matmuls, {PLAIN_ATTENTION}"


@pytest.fixture
def spec(miniature, expected, device):
    text = expected["code"]["prompt_token_ids"] + expected["code"]["targets"]["target-autoround"]["token_ids"]
    autotune = AutotuneSpec(rounds="auto", prefill="auto", text=tuple(text))
    return replace(spec_of(miniature / "target-autoround", device), autotune=autotune)


def knowing(spec, known):
    return replace(spec, autotune=replace(spec.autotune, known=known))


@pytest.mark.parametrize(
    ("seconds", "divergences", "chosen"),
    [
        ({"fp16": 0.6, "int8": 0.4}, {"fp16": 0.001, "int8": 0.009}, ("int8", "int8")),
        ({"fp16": 0.6, "int8": 0.58}, {"fp16": 0.001, "int8": 0.0}, ("fp16", "fp16")),
        (
            {"fp16": 1.0, "int8": 0.4, "int8_per_token": 0.3},
            {"int8": 0.0, "int8_per_token": 0.009},
            ("int8", "int8_per_token"),
        ),
        ({"fp16": 1.0, "int8": 0.4, "int8_per_token": 0.3}, {"int8": 0.0, "int8_per_token": 0.5}, ("int8", "int8")),
        ({"fp16": 0.6, "int8": 0.4}, {"fp16": 0.001, "int8": 0.011}, ("fp16", "fp16")),
        ({"fp16": 0.6, "int8": 0.4}, {"fp16": float("nan"), "int8": 0.5}, (None, None)),
        ({"fp16": 0.98, "int8": 1.2}, {"fp16": 0.0, "int8": 0.0}, (None, None)),
    ],
)
def test_the_fastest_arithmetic_within_the_limit_is_taken(spec, seconds, divergences, chosen):
    known = {divergence(name, kind): value for name in ("rounds", "prefill") for kind, value in divergences.items()}
    with running(knowing(spec, known | timings(bf16=1.0, **seconds))) as engine:
        assert engine.shortcuts == tuple(name and f"{name} matmuls, {PLAIN_ATTENTION}" for name in chosen)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_divergence_is_that_of_the_logprobs(spec, ranks):
    """Compares autotuning's KL divergence with a lower bound that is computed from the top 20 logprobs."""
    text = spec.autotune.text[:40]
    spec = replace(spec, devices=spec.devices * ranks, autotune=replace(spec.autotune, text=text))
    with running(knowing(spec, timings(bf16=1.0, fp16=1.0, int8=0.1))) as engine:
        found = engine.measurements[divergence("prefill", "int8")]

    tops = []
    for arithmetic in ("bf16", "int8"):
        with running(replace(spec, autotune=AutotuneSpec(prefill=arithmetic))) as engine:
            replies = [generate(engine, text[: end + 1], 1, top_logprobs=20) for end in range(len(text))]
        tops.append([dict(reply.tokens[0].top) for reply in replies])
    bound = 0
    for exact, rough in zip(*tops, strict=True):
        p, q = (
            torch.tensor([top[token] for token in exact if token in rough]).double().exp() for top in (exact, rough)
        )
        p, q = (torch.cat([each, (1 - each.sum()).clamp(min=1e-7)[None]]) for each in (p, q))
        bound += (p * (p / q).log()).sum().item() / len(text)
    assert 0 < 0.7 * bound < found < 2 * bound


def test_findings_are_kept_for_the_next_start(miniature, device, monkeypatch, tmp_path, caplog, expected):
    monkeypatch.setenv("AMPFLASH_CACHE_ROOT", str(tmp_path))
    model = prepare(EngineOptions(model=str(miniature / "target-autoround"), device=device, max_num_batched_tokens=32))
    spec = with_autotune_text(replace(model.spec, autotune=AutotuneSpec(rounds="auto")), model.tokenizer, model.writer)
    assert len(spec.autotune.text) > 400

    def measurements():
        with closing(start_engine(spec)) as engine:
            assert generate(engine, expected["code"]["prompt_token_ids"], 2).finish == "length"
            return engine.measurements

    first = measurements()
    (path,) = tmp_path.glob("autotune/*.json")
    assert measurements() == first == json.loads(path.read_text())

    path.write_text(json.dumps(first | timings(bf16=1.0, fp16=0.5) | {divergence("rounds", "fp16"): 0.002}))
    with caplog.at_level(logging.INFO):
        measurements()
    assert "0.0020" in caplog.text
    assert "--decode-arithmetic bf16" in caplog.text

    path.write_text('{"cut short')
    assert measurements().keys() >= timings(bf16=1.0).keys() & first.keys()
    assert json.loads(path.read_text())
