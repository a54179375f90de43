"""Warnings about an engine that works, but worse than expected, and signs of life from a slow start."""

import logging
import re

import pytest
from ampflash import LLM, SamplingParams, _native
from ampflash.checkpoints import download_progress
from ampflash.engine import advice, start_progress
from ampflash.options import EngineOptions
from ampflash.startup.configure import configure
from ampflash.startup.drafter_advice import advise_on_drafter
from harness import TARGET, ZLAB, copy_of, user


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ({"kv_cache_memory_bytes": 12 * 2**20}, True),
        ({"kv_cache_memory_bytes": 12 * 2**20, "max_model_len": 256}, False),
        ({}, False),  # the context gets all of the model's 4,096 positions
    ],
)
def test_a_short_context_that_nobody_asked_for(caplog, options, warned):
    with LLM(TARGET, device="cpu", max_num_seqs=2, **options) as llm:
        wanted = f"Only {llm.max_model_len:,} tokens of context fit"
    matches = [wanted in line and "raise --kv-cache-memory-bytes" in line for line in warnings_in(caplog)]
    assert matches == [True] * warned


def test_a_cap_on_running_requests_is_logged(caplog):
    with caplog.at_level(logging.INFO):
        LLM(TARGET, device="cpu", max_num_seqs=256, max_model_len=256).close()
    assert "--max-num-seqs 256 is capped at 128" in caplog.text


@pytest.mark.parametrize(("taps", "warnings"), [([1, 2, 4], 0), ([5, 0, 3], 1)])
def test_a_drafter_that_reads_the_wrong_layers_is_noticed(caplog, monkeypatch, tmp_path, taps, warnings):
    monkeypatch.setattr(advice, "_WATCHED_ROUNDS", 16)
    monkeypatch.setattr(advice, "_FEWEST_DRAFTED_ROUNDS", 16)
    drafter = {"model": copy_of(ZLAB, tmp_path, dflash_config__target_layer_ids=taps)}
    drafter |= {"embedding_scale": 16, "num_speculative_tokens": 15}
    with LLM(TARGET, device="cpu", speculative_config=drafter, max_num_seqs=2) as llm:
        llm.chat(user("Count from 100 to 160."), SamplingParams(temperature=0))
    assert ["Acceptance has collapsed" in line for line in warnings_in(caplog)] == [True] * warnings


def test_the_warning_returns_only_after_a_while(caplog, monkeypatch):
    watch = advice.AcceptanceWatch()
    for now, warnings in ((0, 1), (300, 1), (700, 2)):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        for round_ in range(512):
            watch.record(7, round_ % 10 == 0)
        assert len(warnings_in(caplog)) == warnings
    assert "1.10 tokens a round" in caplog.text


def test_a_drafter_that_mostly_rests_is_noticed_too(caplog):
    watch = advice.AcceptanceWatch()
    for round_ in range(512):
        watch.record(7 * (round_ % 15 == 0), 0)
    assert "1.00 tokens a round over the last 35 rounds with drafts" in caplog.text


@pytest.mark.parametrize(
    ("model", "drafter", "advised"),
    [
        ("gemma-4-31B-it-int4-AutoRound", None, "No drafter .*z-lab/gemma-4-31B-it-DFlash"),
        ("gemma-4-31B-it-qat-w4a16-ct", None, "No drafter .*google/gemma-4-31B-it-qat-q4_0-unquantized-assistant"),
        ("gemma-4-31B-it-qat-w4a16-ct", "gemma-4-31B-it-DFlash", r"\(QAT\).*qat-q4_0-unquantized-assistant"),
        ("Qwen3.8-27B-int4-AutoRound", None, "No drafter .*z-lab/Qwen3.8-27B-DFlash2"),
        ("gemma-4-31B-it-int4-AutoRound", "gemma-4-31B-it-DFlash", None),
        ("Qwen3.6-35B-A3B-int4-AutoRound", None, 'No drafter .*"method": "mtp"'),
        (TARGET, None, None),
    ],
)
def test_the_drafter_that_suits_a_model_is_named(full_size, caplog, model, drafter, advised):
    folder = full_size.target.parent
    speculation = drafter and {"model": str(folder / drafter)}
    configured = configure(EngineOptions(model=str(folder / model), speculative_config=speculation), (0,))
    with caplog.at_level(logging.INFO):
        caplog.clear()
        advise_on_drafter(configured)
    assert re.search(advised, caplog.text) if advised else not caplog.text


def test_a_slow_start_logs_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(start_progress, "REPORT_SECONDS", 0.001)
    monkeypatch.setattr(start_progress, "GIB", 2**10)
    with caplog.at_level(logging.INFO):
        LLM(TARGET, device="cpu", kv_cache_memory_bytes=2**26).close()
    loaded, planned, _ = _native.start_progress()
    assert 0.9 * planned < loaded <= planned
    assert re.search(r"Loading the weights: \S+ of \S+ GiB|Autotuning: \d+ timings", caplog.text)


def test_a_download_logs_its_progress_where_there_is_no_terminal(monkeypatch, caplog):
    monkeypatch.setattr(download_progress, "REPORT_SECONDS", 0)
    bar = download_progress.progress_bar_class()(desc="(…)629380bac/a.gguf", total=4e9)
    with caplog.at_level(logging.INFO), bar:
        bar.update(1e9)
    assert "Downloading a.gguf: 1.0 of 4.0 GB." in caplog.messages
