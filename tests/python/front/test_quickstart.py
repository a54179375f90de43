"""The model that ./run.sh picks."""

from types import SimpleNamespace

import pytest
from ampflash import _native, quickstart
from ampflash.engine import free_memory
from ampflash.engine.options import EngineOptions
from ampflash.engine.sketch import sketch


@pytest.mark.parametrize(
    ("given", "free_gb", "model", "devices"),
    [
        ({}, [], quickstart.SMALLEST_MODEL, None),
        ({}, [25], quickstart.GEMMA, (0,)),
        ({}, [24, 25], quickstart.GEMMA, (1, 0)),
        ({}, [11, 25], quickstart.GEMMA, (1,)),
        ({}, [20], quickstart.SMALL_MODEL, (0,)),
        ({}, [3], quickstart.SMALLEST_MODEL, (0,)),
        ({"tensor_parallel_size": 1}, [25, 25], quickstart.GEMMA, (0,)),
        ({"devices": (0,)}, [11, 25], quickstart.SMALL_MODEL, (0,)),
        ({"gpu_memory_limit": 10**10}, [80], quickstart.SMALL_MODEL, (0,)),
    ],
)
def test_quickstart_picks_what_the_cards_can_hold(given, free_gb, model, devices):
    chosen = quickstart.choose_model(given, {card: free * 10**9 for card, free in enumerate(free_gb)})
    assert (chosen["model"], chosen.get("devices")) == (model, devices)
    assert ("speculative_config" in chosen) == (model == quickstart.GEMMA)


def planned_context(full_size, ranks, **options):
    drafter = {"model": str(full_size.zlab)}
    options = EngineOptions(model=str(full_size.target), speculative_config=drafter, **options)
    return sketch(options, tuple(range(ranks))).plan(24 * 2**30).max_model_len


@pytest.mark.parametrize(("ranks", "needs"), quickstart.GEMMA_NEEDS.items())
def test_the_thresholds_leave_a_useful_context(full_size, ranks, needs):
    assert planned_context(full_size, ranks, gpu_memory_limit=int(needs)) >= 16384


def test_an_idle_3090_has_32k_of_context_by_default(full_size):
    assert planned_context(full_size, 1) >= 32768


def test_only_candidates_are_opened_and_a_full_one_is_passed_over(monkeypatch, capsys):
    opened = []

    def free_bytes(card):
        opened.append(card)
        if card == 0:
            raise _native.Error("out of memory")
        return [0, 95, 40, 99, 99][card]

    cards = [SimpleNamespace(compute_capability=(major, 6), total_bytes=100) for major in (8, 8, 8, 7, 8)]
    monkeypatch.setattr(_native, "cards", lambda: cards)
    monkeypatch.setattr(_native, "free_bytes", free_bytes)
    free_memory._report(0.9, [0, 1, 2, 3])
    assert (opened, capsys.readouterr().out) == ([0, 1, 2], "[1, 90]\n[2, 40]\n")


def test_the_cards_are_read_by_another_process(device, monkeypatch, capfd):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delattr(_native, "free_bytes")
    usable = free_memory.usable_bytes(0.001, [0])
    assert usable == ({} if device == "cpu" else {0: int(0.001 * _native.cards()[0].total_bytes)})
    assert capfd.readouterr().err == ""
