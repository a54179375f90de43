"""Tests `ampflash bench`."""

import json
import shutil
from contextlib import closing

import pytest
from ampflash.checkpoints.generation import GenerationDefaults
from ampflash.engine.runner import Runner
from ampflash.options import EngineOptions
from ampflash.startup.prepare import prepare
from ampflash.timing import time_requests
from harness import TARGET, ZLAB, device_flags, run


def test_configs_alone_are_enough(tmp_path, device):
    for source in (TARGET, ZLAB):
        (tmp_path / source.name).mkdir()
        shutil.copy(source / "config.json", tmp_path / source.name)
    flags = ["--load-format", "dummy", "--speculative-config", json.dumps({"model": str(tmp_path / ZLAB.name)})]
    result = run(
        *("bench", tmp_path / TARGET.name, *flags, *device_flags(device)),
        *("--context", 64, 300, "--rounds", 5, "--temperature", 0.6, "--json"),
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert [(row["context"], row["rounds"], row["rows_per_round"]) for row in report["results"]] == [
        (64, 5, 16),
        (300, 5, 16),
    ]
    for row in report["results"]:
        assert row["decode_tokens_per_second"] == pytest.approx(1000 * row["tokens_per_round"] / row["round_ms"])
        assert min(row["round_ms"], row["prefill_tokens_per_second"]) > 0
        assert row["floor_ms"] is None if device == "cpu" else 0 < row["floor_ms"] < row["round_ms"]
    assert 0 < report["memory"]["cache_bytes"] <= 2**28
    assert ("CPU" in report["device"]) == (device == "cpu")
    assert "Random weights tell nothing of acceptance" in report["note"]


def test_the_table_without_a_drafter():
    lines = run("bench", TARGET, *device_flags("cpu"), "--context", 32, "--rounds", 3).stdout.splitlines()
    context, rounds, rows, _, tokens, *_ = lines[4].split()
    assert lines[3].startswith("context  rounds  rows/round  round ms  tokens/round")
    assert (context, rounds, rows, tokens) == ("32", "3", "1.0", "1.00")


def test_real_weights_also_give_answers_with_their_acceptance():
    drafter = json.dumps({"model": str(ZLAB), "embedding_scale": 16})
    result = run(
        "bench", TARGET, "-sc", drafter, *device_flags("cpu"), "--context", 32, "--rounds", 4, "--rows", 24, "--json"
    )
    report = json.loads(result.stdout)
    assert report["results"][0]["rows_per_round"] == 24
    assert [answer["answer"] for answer in report["answers"]] == ["prose", "code"]
    for answer in report["answers"]:
        assert 1 < answer["tokens"] <= 32
        assert 1 <= answer["tokens_per_round"] <= answer["rows_per_round"]


def test_a_round_s_bytes_are_the_weights_and_the_visible_cache():
    result = run("bench", TARGET, *device_flags("cpu"), "--context", 200, "--rounds", 1, "--json")
    mlp, sliding, full = 3 * 1024 * 256, (1024 + 512 + 512 + 1024) * 256, (2048 + 1024 + 2048) * 256
    weights = (6 * mlp + 4 * sliding + 2 * full) * 4.125 / 8 + 4096 * 256 * 2
    cache = (4 * 128 * 2 * (256 + 256) + 2 * 200 * 2 * (128 + 512)) * 2
    assert json.loads(result.stdout)["results"][0]["round_gb"] == pytest.approx((weights + cache) / 1e9)


def test_a_context_that_leaves_no_room():
    result = run("bench", TARGET, *device_flags("cpu"), "--context", "4K")
    assert (result.returncode, result.stdout) == (1, "")
    assert "--context 4096 leaves no room" in result.stderr


def test_timing_twice_prefills_the_prompts_twice():
    with closing(Runner(prepare(EngineOptions(model=str(TARGET), device="cpu")).spec)) as runner:
        for call in (1, 2):
            time_requests(runner, [64], 2, None, GenerationDefaults())
            assert runner.stats().prefill_tokens == call * 2 * 64  # each call also warms up with a prompt
