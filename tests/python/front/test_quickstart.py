"""The model that ./run.sh picks."""

import re
from types import SimpleNamespace

import pytest
from ampflash import _native, quickstart
from ampflash.options import EngineOptions
from ampflash.quickstart import GEMMA_12B_INT4, GEMMA_12B_INT8, GEMMA_26B, GEMMA_31B
from ampflash.startup import free_memory
from ampflash.startup.configure import configure
from ampflash.startup.free_memory import UsableCard
from harness import CHECKOUT


@pytest.mark.parametrize(
    ("given", "free_gb", "model", "devices"),
    [
        ({}, [], quickstart.SMALLEST_MODEL, None),
        ({}, [25], GEMMA_31B.model, (0,)),
        ({}, [24, 25], GEMMA_31B.model, (1, 0)),
        ({}, [11, 25], GEMMA_31B.model, (1,)),
        ({}, [20], GEMMA_26B.model, (0,)),
        ({}, [11.5, 11.5], GEMMA_26B.model, (0, 1)),
        ({}, [15.4], GEMMA_12B_INT8.model, (0,)),
        ({}, [11.5], GEMMA_12B_INT4.model, (0,)),
        ({}, [7.5, 7.5], GEMMA_12B_INT4.model, (0, 1)),
        ({}, [7.5], quickstart.SMALL_MODEL, (0,)),
        ({}, [3], quickstart.SMALLEST_MODEL, (0,)),
        ({"tensor_parallel_size": 1}, [25, 25], GEMMA_31B.model, (0,)),
        ({"devices": (0,)}, [11, 25], GEMMA_12B_INT4.model, (0,)),
        ({"tensor_parallel_size": 2}, [11], GEMMA_12B_INT4.model, None),
        ({"gpu_memory_limit": 10**10}, [80], GEMMA_12B_INT4.model, (0,)),
    ],
)
def test_quickstart_picks_what_the_cards_can_hold(given, free_gb, model, devices):
    chosen = quickstart.choose_model(
        given, {card: UsableCard(free * 10**9, 936e9) for card, free in enumerate(free_gb)}
    )
    assert (chosen["model"], chosen.get("devices")) == (model, devices)
    assert ("speculative_config" in chosen) == ("gemma" in model)


# Each card's memory at the default --gpu-memory-utilization, and its data sheet's memory bandwidth.
CARDS = {
    "3090": UsableCard(23.2e9, 936e9),
    "4090": UsableCard(23.2e9, 1008e9),
    "4080": UsableCard(15.4e9, 717e9),
    "4060 Ti": UsableCard(15.4e9, 288e9),
    "A4000": UsableCard(15.4e9, 448e9),
    "L4": UsableCard(21.7e9, 300e9),
    "A6000": UsableCard(46.9e9, 768e9),
    "H100": UsableCard(78e9, 3352e9),
}


@pytest.mark.parametrize(
    ("given", "names", "devices"),
    [
        ({}, ["3090", "4060 Ti"], (0,)),
        ({}, ["A4000", "3090"], (1,)),
        ({}, ["3090", "3090"], (0, 1)),
        ({}, ["4090", "3090"], (0, 1)),
        ({}, ["3090", "4080"], (0, 1)),
        ({}, ["3090", "L4", "4080"], (0, 2)),
        ({}, ["H100", "3090"], (0,)),
        ({}, ["4060 Ti", "4060 Ti"], (0, 1)),
        ({"tensor_parallel_size": 1}, ["A6000", "3090"], (1,)),
        ({"tensor_parallel_size": 2}, ["3090", "4060 Ti"], (0, 1)),
    ],
)
def test_cards_are_paired_only_where_that_is_faster_or_needed(given, names, devices):
    chosen = quickstart.choose_model(given, {index: CARDS[name] for index, name in enumerate(names)})
    assert (chosen["model"], chosen["devices"]) == (GEMMA_31B.model, devices)


def planned_context(full_size, choice, ranks, **options):
    """Plans with the dummy checkpoints of the same names. Both assistants of the 12B have one shape."""
    model, drafter = (
        str(full_size.target.with_name(name.partition("/")[2].replace("-qat-q4_0-unquantized", "")))
        for name in (choice.model, choice.drafter)
    )
    options = EngineOptions(model=model, speculative_config={"model": drafter}, **options)
    return configure(options, tuple(range(ranks))).plan(24126 * 2**20).max_model_len


@pytest.mark.parametrize("choice", quickstart.CHOICES, ids=lambda choice: choice.model)
def test_the_thresholds_leave_a_useful_context(full_size, choice):
    for ranks, needs in choice.needs.items():
        assert planned_context(full_size, choice, ranks, gpu_memory_limit=int(needs)) >= 16384


def test_an_idle_3090_has_the_context_that_the_manual_gives(full_size):
    manual = (CHECKOUT / "docs" / "formats.md").read_text(encoding="utf-8")
    context = re.search(rf"^\| `{GEMMA_31B.model}` \| .*? \| (\S+) \|", manual, re.MULTILINE)[1]
    assert f"{planned_context(full_size, GEMMA_31B, 1):,}" == context


def test_only_candidates_are_opened_and_a_full_one_is_passed_over(monkeypatch, capsys):
    opened = []

    def free_bytes(card):
        opened.append(card)
        if card == 0:
            raise _native.Error("out of memory")
        return [0, 100, 50, 99, 99][card]

    cards = [
        SimpleNamespace(compute_capability=(major, 6), total_bytes=100, peak_bytes_per_second=7)
        for major in (8, 8, 8, 7, 8)
    ]
    monkeypatch.setattr(_native, "cards", lambda: cards)
    monkeypatch.setattr(_native, "free_bytes", free_bytes)
    free_memory._report(0.9, [0, 1, 2, 3])
    assert (opened, capsys.readouterr().out) == ([0, 1, 2], "[1, 90, 7]\n[2, 40, 7]\n")


def test_the_cards_are_read_by_another_process(device, monkeypatch, capfd):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delattr(_native, "free_bytes")
    usable = {index: card.usable_bytes for index, card in free_memory.usable_cards(0.001, [0]).items()}
    assert usable == ({} if device == "cpu" else {0: int(0.001 * _native.cards()[0].total_bytes)})
    assert capfd.readouterr().err == ""
