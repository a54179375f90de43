"""Checks the software, the host, the driver and the cards."""

import os
import platform
import re
from pathlib import Path

from ampflash import _native
from ampflash.doctor.findings import Check, Finding, Status
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.startup.devices import CPU, GIB, choose_devices
from ampflash.version import describe_version

_SHOWN_VARIABLES = re.compile(
    r"CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|MODULE_LOADING)|NCCL_(P2P|SHM|CUMEM)_\w+|AMPFLASH_EMULATE_\w+"
)
_DRIVER_FILE = Path("/proc/driver/nvidia/version")  # absent under WSL2
# Warn if more of a card's memory than this is in use. A desktop and this process together take less.
_BUSY_BYTES = 2 * GIB


def check_host() -> Check[None]:
    system = f"Python {platform.python_version()}; Linux {platform.release()}; {' '.join(platform.libc_ver())}"
    yield Finding(Status.INFO, "software", f"{describe_version()}; {system}")
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0))
    yield Finding(Status.INFO, "host", f"{', '.join(set(names))}; {cores} cores to use; {memory / GIB:.0f} GiB")
    if shown := [f"{name}={value}" for name, value in sorted(os.environ.items()) if _SHOWN_VARIABLES.fullmatch(name)]:
        yield Finding(Status.INFO, "variables", " ".join(shown))


def check_cards(options: EngineOptions) -> Check[tuple[int, ...]]:
    """Returns the cards to try: those that the options name, or else all that can run the engine."""
    if options.device == "cpu":
        yield Finding(Status.INFO, "cards", "Not looked at, as --device cpu asks.")
        return (CPU,) * options.tensor_parallel_size
    named = options.devices is not None or options.tensor_parallel_size > 1
    cards = yield from _check_driver(needed=named or options.device == "cuda")
    usable = []
    for index, card in enumerate(cards):
        finding = _check_card(index, card)
        if finding.status != Status.FAILED and _is_new_enough(card):
            usable.append(index)
        yield finding
    if cards and (named or not usable):
        try:
            return choose_devices(options)
        except StartupError as error:
            yield Finding(Status.FAILED, "cards", str(error))
    return tuple(usable) or (CPU,)


def _check_driver(needed: bool) -> Check[list[_native.Card]]:
    absent = Status.FAILED if needed else Status.WARNING
    version = _native.driver_cuda_version()
    if not version:
        advice = "Install version 580 or newer; a container also needs --gpus all. Without it, only the slow CPU runs."
        yield Finding(absent, "driver", f"No NVIDIA driver was found. {advice}")
        return []
    release = re.search(r"\d+\.\d+[.\d]*", _DRIVER_FILE.read_text()) if _DRIVER_FILE.exists() else None
    driver = f"NVIDIA {release[0] + ', ' if release else ''}for CUDA {version // 1000}.{version % 1000 // 10}"
    try:
        cards = _native.cards()
    except _native.Error as error:
        yield Finding(Status.FAILED, "driver", f"{driver}: {error}")
        return []
    yield Finding(Status.OK, "driver", driver)
    if not cards:
        yield Finding(absent, "cards", "None is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return cards


def _is_new_enough(card: _native.Card) -> bool:
    return card.compute_capability >= _native.oldest_capability()


def _check_card(index: int, card: _native.Card) -> Finding:
    subject = f"card {index}"
    name = f"{card.name} (sm_{''.join(map(str, card.compute_capability))}, {card.multiprocessors} multiprocessors)"
    if not _is_new_enough(card):
        return Finding(Status.WARNING, subject, f"{name} is older than Ampere, and cannot be used.")
    try:
        free = _native.free_bytes(index)
    except _native.Error as error:
        return Finding(Status.FAILED, subject, f"{name}: {error}")
    text = f"{name}: {free / GIB:.1f} of {card.total_bytes / GIB:.1f} GiB free"
    if card.total_bytes - free > _BUSY_BYTES:
        return Finding(Status.WARNING, subject, f"{text}. nvidia-smi shows who holds the rest.")
    return Finding(Status.OK, subject, text)
