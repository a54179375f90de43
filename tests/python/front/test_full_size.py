"""Serves Gemma-4-31B and its drafter with random weights, from benchmarks/dummy_checkpoints.py --weights."""

import os
import re
from pathlib import Path

import pytest
from ampflash import _native
from harness import Server

LIMIT_GIB = 22.5
COMMAND = [
    *("--model", "models/gemma-4-31B-it-int4-AutoRound", "--tensor-parallel-size", "2"),
    *("--disable-custom-all-reduce", "--attention-backend", "FLASHINFER", "--speculative-config"),
    '{"method":"dflash","model":"models/gemma-4-31B-it-speculator-dflash","num_speculative_tokens":8}',
]


def test_two_ranks_serve_the_31b_within_a_3090_each(device):
    models = os.environ.get("AMPFLASH_TEST_DUMMY_CHECKPOINTS")
    if device == "cpu" or models is None:
        pytest.skip("needs a card of 48 GB to itself, and dummy checkpoints: see docs/contributing/development.md")
    free_before = _native.free_bytes(0)
    limits = ["--devices", "0,0", "--gpu-memory-limit", f"{LIMIT_GIB}GiB"]
    with Server(*COMMAND, *limits, cwd=Path(models).parent) as server:
        model = server.openai().models.list().data[0]
        reply = server.openai().completions.create(
            model=model.id, prompt=[204] * 9000, max_tokens=32, extra_body={"ignore_eos": True}
        )
        used_gib = (free_before - _native.free_bytes(0)) / 2**30
        print(server.log, f"Both ranks together hold {used_gib:.2f} GiB.")
        assert reply.usage.completion_tokens == 32
        assert (
            server.metric("spec_decode_num_draft_tokens_total") == 7 * server.metric("spec_decode_num_drafts_total") > 0
        )
        assert re.search("clamped from 8 to 7", server.log)
        assert 100_000 < model.max_model_len < 262_144
        assert used_gib <= 2 * LIMIT_GIB
