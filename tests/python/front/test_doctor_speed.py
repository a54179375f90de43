"""Tests what `ampflash doctor` reports about power limits, clocks and PCIe links, and its speed projection."""

import ctypes
import json
import random
import re
import shutil
import subprocess
import time

import pytest
from ampflash import _native
from ampflash.doctor import examination, load, nvml, projection, speed
from ampflash.doctor.findings import Status
from ampflash.doctor.projection import FAST, NARROW_LINK, SLOW, WIDE_LINK, Link, Machine, round_parts, round_seconds
from ampflash.doctor.tiny_gemma import tiny_gemma
from ampflash.errors import StartupError
from ampflash.startup.devices import CPU
from harness import CHECKOUT

STOCK = {
    "EnforcedPowerLimit": 350_000,
    "PowerManagementDefaultLimit": 350_000,
    "PowerUsage": 341_200,
    "ClockInfo": 1560,
    "CurrentClocksEventReasons": 0x4,  # the power limit, which any busy card reaches
    "CurrPcieLinkGeneration": 4,
    "CurrPcieLinkWidth": 16,
    "MaxPcieLinkGeneration": 4,
    "MaxPcieLinkWidth": 16,
}
CAPPED = STOCK | {"EnforcedPowerLimit": 230_000, "PowerUsage": 229_700, "ClockInfo": 825}
NOT_SUPPORTED, DRIVER_NOT_LOADED = 3, 9


class FakeNvml:
    """A fake NVML library. It has only getters, so changing a setting fails. Card N is on PCI bus N + 1."""

    def __init__(self, cards, start):
        self._cards = cards
        self.nvmlInit_v2 = lambda: start
        self.nvmlErrorString = lambda status: {DRIVER_NOT_LOADED: b"Driver Not Loaded"}[status]

    def __getattr__(self, function):
        name = re.fullmatch(r"nvmlDeviceGet(\w+)", function)[1]

        def find(address, handle):
            handle.contents.value = int(address.split(b":")[1], 16)
            return 0

        def get(handle, *arguments):
            *selectors, result = arguments
            assert selectors == [1] * (name == "ClockInfo")
            assert ctypes.sizeof(result.contents) == (8 if name == "CurrentClocksEventReasons" else 4)
            if name not in (card := self._cards[handle.value - 1]):
                return NOT_SUPPORTED
            result.contents.value = card[name]
            return 0

        return find if name == "HandleByPciBusId_v2" else get


@pytest.fixture
def examine(monkeypatch):
    """Returns a function that runs the doctor's speed checks on fake cards, giving each finding's status and text."""
    monkeypatch.setattr(examination, "isolated", lambda _, check, *__: check)
    monkeypatch.setattr(_native, "pci_address", lambda card: f"0000:{card + 1:02X}:00.0")
    monkeypatch.setattr(speed, "read_under_load", lambda _, sensors: sensors.read())

    def run(*cards, name="NVIDIA GeForce RTX 3090", start=0):
        monkeypatch.setattr(_native, "cards", lambda: [_native.Card(name, (8, 6))] * len(cards))
        if start is not None:
            monkeypatch.setattr(ctypes, "CDLL", lambda _: FakeNvml(cards, start))
        return {each.subject: (each.status, each.text) for each in examination._examine_speed(tuple(range(len(cards))))}

    return run


def projected(row):
    """Reads the projected tokens a second on prose from a table row of docs/projection.md."""
    return re.search(rf"\| {row} \| (.*?) \|", (CHECKOUT / "docs" / "projection.md").read_text(encoding="utf-8"))[1]


def test_a_capped_card_gets_its_cost_and_the_command_that_lifts_the_cap(examine):
    report = examine(CAPPED, STOCK)
    status, text = report["power 0"]
    assert status == Status.WARNING
    assert f"against {projected('One card, stock power')} at" in text
    assert "`sudo nvidia-smi -i 0000:01:00.0 -pl 350`" in text
    assert text in " ".join((CHECKOUT / "docs" / "commands.md").read_text(encoding="utf-8").split())
    assert (report["power 1"][0], "350 W, its default" in report["power 1"][1]) == (Status.OK, True)
    assert report["link 0"] == (Status.OK, "PCIe 4.0 x16 under load, its maximum.")


@pytest.mark.parametrize(
    ("changes", "status", "said"),
    [
        ({"EnforcedPowerLimit": 290_000, "ClockInfo": 1380}, Status.OK, "more power would add little"),
        ({"ClockInfo": 900, "CurrentClocksEventReasons": 0x24}, Status.WARNING, "too hot"),
        ({"ClockInfo": 450, "CurrentClocksEventReasons": 0x88}, Status.WARNING, "power cables"),
        ({"ClockInfo": 900, "PowerUsage": 210_000}, Status.WARNING, "-i 0000:01:00.0 -rgc"),
        ({"ClockInfo": 900}, Status.WARNING, "only a higher limit"),
    ],
)
def test_the_advice_follows_the_cause(examine, changes, status, said):
    found, text = examine(STOCK | changes)["power 0"]
    assert (found, said in text, " -pl " in text) == (status, True, False)


@pytest.mark.parametrize(
    ("generation", "width", "row", "status"),
    [(3, 4, "x4", Status.WARNING), (4, 2, "x4", Status.WARNING), (4, 8, "x16", Status.OK)],
)
def test_the_slower_link_sets_the_pace_of_two_cards(examine, generation, width, row, status):
    report = examine(STOCK, STOCK | {"CurrPcieLinkGeneration": generation, "CurrPcieLinkWidth": width})
    assert report["link 1"][1].startswith(f"PCIe {generation}.0 x{width} under load, of at most PCIe 4.0 x16.")
    found, text = report["two cards"]
    assert f"at {projected(f'Two cards, {row}, stock power')} tokens a second" in text
    assert (found, "Card 1's" in text) == (status, status == Status.WARNING)


@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 3090 Ti", "NVIDIA H100 limited to an RTX 3090"])
def test_another_card_gets_the_facts_and_no_cost(examine, name):
    report = examine(CAPPED, CAPPED, name=name)
    assert list(report) == ["power 0", "link 0", "power 1", "link 1"]
    assert re.fullmatch(r"The limit is 230 W, .* 350 W\. .* 825 MHz .* only for an RTX 3090\.", report["power 0"][1])


def test_figures_that_the_driver_withholds_fail_nothing(examine):
    chance = random.Random(0)
    cards = [{}, *({name: value for name, value in CAPPED.items() if chance.random() < 0.6} for _ in range(11))]
    report = examine(*cards)
    assert not [text for status, text in report.values() if status == Status.FAILED or "None" in text]
    assert report["link 0"] == (Status.INFO, "The driver does not report the PCIe link.")


@pytest.mark.parametrize(("start", "said"), [(None, "libabsent.so did not load"), (DRIVER_NOT_LOADED, "Not Loaded")])
def test_a_machine_without_nvml_gets_one_clear_line(examine, monkeypatch, start, said):
    monkeypatch.setattr(nvml, "LIBRARY", "libabsent.so")
    ((status, text),) = examine(STOCK, start=start).values()
    assert (status, said in text, "container" in text, "WSL2" in text) == (Status.INFO, True, True, True)


def test_a_card_too_full_for_the_load_still_shows_its_limit(examine, monkeypatch):
    def refuse(*_):
        raise StartupError("It does not fit.")

    monkeypatch.setattr(speed, "read_under_load", refuse)
    ((status, text),) = examine(CAPPED).values()
    assert (status, "230 W" in text, text.endswith("It does not fit.")) == (Status.WARNING, True, True)


def test_the_load_is_mostly_weights_and_fits_beside_a_desktop():
    assert 1.5e9 < _native.plan(load.wide_gemma(0), 4 * 2**30).weight_bytes < 2e9


def test_readings_start_once_the_clock_has_settled_and_the_median_counts(monkeypatch):
    monkeypatch.setattr(load, "wide_gemma", lambda card: tiny_gemma((card,)))
    monkeypatch.setattr(load, "SETTLING_SECONDS", 0.2)
    clocks, times = iter([1900, 700, 820, 830, 825, 810, 840, 300, 835]), []

    class Sensors:
        def read(self):
            times.append(time.monotonic())
            return nvml.Reading(None, None, None, next(clocks), False, False, None, None)

    start = time.monotonic()
    assert load.read_under_load(CPU, Sensors()).mhz == 825
    assert times[0] - start > 0.2


def test_a_real_card_reads_as_nvidia_smi_says(device):
    if device == "cpu" or not shutil.which("nvidia-smi"):
        pytest.skip("needs a card and nvidia-smi")
    address = _native.pci_address(0)
    fields = "enforced.power.limit,power.default_limit,clocks.max.sm,pcie.link.gen.max,pcie.link.width.max"
    query = ["nvidia-smi", "-i", address, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    answers = subprocess.check_output(query, text=True).split(",")
    limit, default, top_mhz, generation, width = (None if "[" in each else round(float(each)) for each in answers)
    reading = load.read_under_load(0, nvml.Sensors(address))
    print(reading)
    assert (reading.limit_watts, reading.default_watts) == (limit, default)
    assert reading.best_link == (Link(generation, width) if generation and width else None)
    assert top_mhz / 4 < reading.mhz <= top_mhz
    assert reading.drawn_watts is None or limit is None or reading.drawn_watts > limit / 3, "the card was nearly idle"


def test_the_projection_starts_from_the_published_round():
    measured = json.loads((CHECKOUT / "docs" / "measurements.json").read_bytes())["rounds"]["rows"]["1K"]
    assert f"took {1000 * projection.H100_ROUND_SECONDS:.2f} ms" in (CHECKOUT / "docs" / "projection.md").read_text()
    assert projection.H100_OTHER_KERNELS_SECONDS > 0
    moved = projection.TILES * projection.TILE_BYTES + projection.OTHER_BYTES
    assert moved / 1e9 == pytest.approx(measured["GB read"], rel=0.02)


def test_the_projection_agrees_with_sums_done_by_hand():
    # An all-reduce of 16 tokens is 168 KiB. Its time is interpolated between those measured at 80 and 320 KiB.
    sums = 131 * (38 + 40 * 88 / 240) + 2 * 24
    for link, times in ((WIDE_LINK, 1), (NARROW_LINK, 2)):
        assert round_parts(Machine((1560, 1560), link), "bf16", SLOW)["PCIe"] == pytest.approx(times * sums * 1e-6)
    # The data sheet's peak FLOPS are at 1,695 MHz. Each of 16 tokens passes through the target, two LM heads and the
    # drafter.
    operations = 2 * 16 * (29.3e9 + 2 * 1.41e9 + 1.59e9)
    for arithmetic, peak in (("bf16", 71e12), ("fp16", 142e12), ("int8", 284e12)):
        seconds = round_parts(Machine((1695, 1695)), arithmetic, FAST)["Tensor cores"]
        assert seconds == pytest.approx(operations / peak / 0.85, rel=0.01)


def test_a_lower_clock_or_a_slower_link_never_projects_faster():
    chance = random.Random(0)
    links = [Link(generation, width) for generation in range(1, 6) for width in (1, 2, 4, 8, 16)]
    for _ in range(200):
        low, high = sorted(chance.choices(range(200, 2100), k=2))
        narrow, wide = sorted(chance.choices(links, k=2), key=lambda link: link.width << link.generation)
        worse, better = round_seconds(Machine((low, low), narrow)), round_seconds(Machine((high, high), wide))
        assert better[FAST] <= better[SLOW] <= worse[SLOW]
        assert better[FAST] <= worse[FAST]
