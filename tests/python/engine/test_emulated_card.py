"""Tests AMPFLASH_EMULATE_RTX_3090, which limits a larger card to an RTX 3090's memory and SM count."""

import pytest
from ampflash import _native
from ampflash.startup.autotune_cache import measurements_path
from driver import generate, spec_of, started

MIB = 2**20
SWITCH = "AMPFLASH_EMULATE_RTX_3090"


@pytest.fixture
def card(device, monkeypatch):
    monkeypatch.delenv(SWITCH, raising=False)
    if device == "cpu" or _native.cards()[0].total_bytes < 24126 * MIB or _native.cards()[0].multiprocessors < 82:
        pytest.skip("needs a card at least as large as an RTX 3090")
    return _native.cards()[0]


def test_what_is_in_use_counts_against_a_3090s_memory(card, monkeypatch):
    used = card.total_bytes - _native.free_bytes(0)
    monkeypatch.setenv(SWITCH, "1")
    emulated = _native.cards()[0]
    assert (emulated.total_bytes, emulated.multiprocessors) == (24126 * MIB, 82)
    # Other tests may be using the card.
    assert _native.free_bytes(0) == pytest.approx(24126 * MIB - used, abs=1024 * MIB)


def test_the_engine_keeps_to_a_3090s_memory_and_caches_its_autotuning_apart(card, miniature, monkeypatch):
    model, prompt = miniature / "target-autoround", [2, 105, 204]
    own_path = measurements_path(spec_of(model, "cuda"))
    monkeypatch.setenv(SWITCH, "1")
    assert measurements_path(spec_of(model, "cuda")) != own_path
    with started(model, "cuda") as engine:
        assert engine.plan.budget_bytes < 0.92 * 24126 * MIB
        assert len(generate(engine, prompt, 8).ids) == 8
