"""Which cards start-up places the ranks on, and when it falls back to the CPU."""

import os

import pytest
from ampflash import StartupError, _native
from ampflash._native import Card
from ampflash.options import EngineOptions
from ampflash.startup.devices import choose_devices
from preparing import prepared


def test_placing_ranks_on_cards(monkeypatch):
    cards = [Card("RTX 3090", (8, 6))]
    monkeypatch.setattr("ampflash._native.cards", lambda: cards)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(StartupError, match="--devices 0,0"):
        choose_devices(EngineOptions(model="m", tensor_parallel_size=2))
    assert choose_devices(EngineOptions(model="m", tensor_parallel_size=2, devices=(0, 0))) == (0, 0)
    assert os.environ == {"CUDA_MODULE_LOADING": "EAGER"}
    with pytest.raises(StartupError, match="names card 1"):
        choose_devices(EngineOptions(model="m", devices=(1,)))
    cards.append(Card("GTX 1080", (6, 1)))
    with pytest.raises(StartupError, match="GTX 1080"):
        choose_devices(EngineOptions(model="m", tensor_parallel_size=2))
    cards.clear()
    assert choose_devices(EngineOptions(model="m")) == (-1,)
    with pytest.raises(StartupError, match="--device cpu"):
        choose_devices(EngineOptions(model="m", device="cuda"))


def test_only_placements_that_the_engine_takes_are_suggested(monkeypatch):
    monkeypatch.setattr("ampflash._native.cards", lambda: [Card("RTX 3090", (8, 6))] * 2)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(StartupError, match=r"--devices 0,0,0,0\.$"):
        choose_devices(EngineOptions(model="m", tensor_parallel_size=4))
    assert choose_devices(EngineOptions(model="m", tensor_parallel_size=4, devices=(0,) * 4)) == (0,) * 4
    with pytest.raises(StartupError, match="a card of its own, or all of them the same one"):
        choose_devices(EngineOptions(model="m", tensor_parallel_size=4, devices=(0, 0, 1, 1)))


def test_only_a_small_model_falls_back_to_the_cpu(monkeypatch, caplog, full_size):
    def broken():
        raise _native.Error("the driver is too old")

    monkeypatch.setattr("ampflash._native.cards", broken)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(StartupError, match=r"driver is too old\. With \d\d\.\d GB of weights.*--device cpu"):
        prepared(full_size.target, device="auto", load_format="dummy")
    with pytest.raises(StartupError, match=r"driver is too old.*--device cpu"):
        prepared(device="auto", tensor_parallel_size=2)
    assert prepared(full_size.target, load_format="dummy", tensor_parallel_size=2).spec.devices == (-1, -1)
    assert "Running on the CPU" not in caplog.text
    assert prepared(device="auto").spec.devices == (-1,)
    assert "Running on the CPU" in caplog.text
