"""Reports each card's power limit, clock and PCIe link, and on an RTX 3090 estimates their effect on decoding speed."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ampflash import _native
from ampflash.doctor.findings import Check, Finding, Status
from ampflash.doctor.load import read_under_load
from ampflash.doctor.nvml import NvmlUnavailableError, Reading, Sensors
from ampflash.doctor.projection import STOCK_MHZ, WIDE_LINK, Link, Machine, round_seconds, tokens_per_second
from ampflash.errors import Error

_RTX_3090 = re.compile(r"(NVIDIA )?(GeForce )?RTX 3090")  # not the Ti, nor a card under AMPFLASH_EMULATE_RTX_3090
_NOTABLE_SLOWDOWN = 1.05
_WITHOUT_NVML = (
    "ampflash runs without it. In a container, add utility to NVIDIA_DRIVER_CAPABILITIES. Under WSL2, run "
    "`nvidia-smi -q` in Windows."
)


class Loaded(NamedTuple):
    """An RTX 3090's clock and PCIe link, read while it is decoding."""

    mhz: int
    link: Link


def check_speed(card: int) -> Check[Loaded | None]:
    """Reports a card's power limit, clock and PCIe link. For an RTX 3090, returns the last two if both were read."""
    address = _native.pci_address(card)
    try:
        sensors = Sensors(address)
    except NvmlUnavailableError as error:
        text = f"The power limit, the clock and the PCIe link were not read: {error}. {_WITHOUT_NVML}"
        yield Finding(Status.INFO, f"power {card}", text)
        return None
    try:
        reading = read_under_load(card, sensors)
    except (Error, _native.Error) as error:
        text = f"{_describe_limit(sensors.read())}. The clock and the link were not read, as no load started: {error}"
        yield Finding(Status.WARNING, f"power {card}", text)
        return None
    is_3090 = bool(_RTX_3090.fullmatch(_native.cards()[card].name))
    yield _judge_power(card, address, reading, is_3090)
    yield _judge_link(card, reading)
    return Loaded(reading.mhz, reading.link) if is_3090 and reading.mhz and reading.link else None


def judge_pair(cards: Mapping[int, Loaded]) -> Finding:
    """Projects the speed of tensor parallelism on two cards.

    They all-reduce in every layer, so the lower clock and the slower PCIe link set the pace.
    """
    clocks = [card.mhz for card in cards.values()]
    narrowest = max(cards, key=lambda card: cards[card].link.slowdown)
    link = cards[narrowest].link
    pair, wide = _at(min(clocks), link), _at(min(clocks), WIDE_LINK)
    text = (
        f"With -tp 2 and no peer link, cards {' and '.join(map(str, cards))} are projected to decode the 31B at "
        f"{_speed(pair)} tokens a second on prose, against {_speed(_at(max(clocks)))} on one card."
    )
    if not _is_slower(pair, wide):
        return Finding(Status.OK, "two cards", text)
    advice = f"Card {narrowest}'s {link} holds them back: a slot with {WIDE_LINK} or 4.0 x8 would give {_speed(wide)}."
    return Finding(Status.WARNING, "two cards", f"{text} {advice}")


def _judge_power(card: int, address: str, reading: Reading, is_3090: bool) -> Finding:
    clock = f"{reading.mhz:,} MHz" if reading.mhz else "a clock that the driver does not report"
    draw = f" and draws {reading.drawn_watts} W" if reading.drawn_watts else ""
    sentences = [f"{_describe_limit(reading)}. While decoding it runs at {clock}{draw}."]
    is_slow = reading.too_hot or reading.braked
    if is_3090 and reading.mhz:
        here, stock = _at(reading.mhz), _at(STOCK_MHZ)
        projected = f"At that clock it is projected to decode the 31B at {_speed(here)} tokens a second on prose"
        if _is_slower(here, stock):
            is_slow = True
            sentences.append(f"{projected}, against {_speed(stock)} at a stock card's {STOCK_MHZ:,} MHz.")
        else:
            sentences.append(f"{projected}, so more power would add little.")
    elif not is_3090:
        sentences.append("The cost is projected only for an RTX 3090.")
    if is_slow:
        sentences.append(_remedy(address, reading))
    return Finding(Status.WARNING if is_slow else Status.OK, f"power {card}", " ".join(sentences))


def _describe_limit(reading: Reading) -> str:
    limit, default = reading.limit_watts, reading.default_watts
    if limit is None:
        return "The driver reports no power limit"
    if default is None:
        return f"The limit is {limit} W"
    return f"The limit is {limit} W, {'its default' if limit == default else f'against a default of {default} W'}"


def _remedy(address: str, reading: Reading) -> str:
    if reading.too_hot:
        return "It is slowing down because it is too hot: check its fans and the air around it."
    if reading.braked:
        return "Its board is holding the clock down: check its power cables, the power supply and its cooling."
    if reading.limit_watts and reading.default_watts and reading.limit_watts < reading.default_watts:
        command = f"sudo nvidia-smi -i {address} -pl {reading.default_watts}"
        return f"If your power supply and cooling allow it, `{command}` restores the default."
    if reading.limit_watts and reading.drawn_watts and reading.drawn_watts > 0.95 * reading.limit_watts:
        return "It draws all that its limit allows, so only a higher limit would raise the clock."
    return f"If the clock was locked, `sudo nvidia-smi -i {address} -rgc` frees it."


def _judge_link(card: int, reading: Reading) -> Finding:
    link, best = reading.link, reading.best_link
    if link is None:
        return Finding(Status.INFO, f"link {card}", "The driver does not report the PCIe link.")
    text = f"{link} under load" + ("" if best is None else ", its maximum" if link == best else f", of at most {best}")
    text += "."
    if best and (link.generation < best.generation or link.width < best.width):
        text += " The slot, a riser or a BIOS setting may limit it."
    if link.slowdown > _NOTABLE_SLOWDOWN:
        text += " That does not slow one card's rounds, only loading and the cache in host memory."
        return Finding(Status.INFO, f"link {card}", text)
    return Finding(Status.OK, f"link {card}", text)


def _at(mhz: int, link: Link | None = None) -> Machine:
    return Machine((mhz, mhz), link)


def _speed(machine: Machine) -> str:
    return tokens_per_second(round_seconds(machine))


def _is_slower(machine: Machine, other: Machine) -> bool:
    """Whether `machine` is notably slower than `other` at either end of the projected range."""
    ends = zip(round_seconds(machine), round_seconds(other), strict=True)
    return any(mine > _NOTABLE_SLOWDOWN * theirs for mine, theirs in ends)
