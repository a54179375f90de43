"""Reads a card's power, clock and PCIe link from NVML, the driver's library behind nvidia-smi. It sets nothing."""

import ctypes
from typing import NamedTuple

from ampflash.doctor.projection import Link

LIBRARY = "libnvidia-ml.so.1"
# Constants from nvml.h. Each slowdown mask combines two of NVML's clock throttle reasons.
_CLOCK_SM = 1
_THERMAL_SLOWDOWN = 0x20 | 0x40
_HARDWARE_SLOWDOWN = 0x08 | 0x80


class NvmlUnavailableError(Exception):
    pass


class Reading(NamedTuple):
    """One reading of a card's sensors. A field is None if the driver does not report it, as under WSL2 or in a VM."""

    limit_watts: int | None
    default_watts: int | None
    drawn_watts: int | None  # the mean over the last second
    mhz: int | None
    too_hot: bool
    braked: bool  # the board slows itself, because of heat or its power supply
    link: Link | None  # the current PCIe link, whose generation drops while the card is idle
    best_link: Link | None


class Sensors:
    def __init__(self, pci_address: str) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError:
            raise NvmlUnavailableError(f"{LIBRARY} did not load") from None
        self._library.nvmlErrorString.restype = ctypes.c_char_p
        self._card = ctypes.c_void_p()
        status = self._library.nvmlInit_v2() or self._library.nvmlDeviceGetHandleByPciBusId_v2(
            pci_address.encode(), ctypes.pointer(self._card)
        )
        if status:
            raise NvmlUnavailableError(f"NVML says: {self._library.nvmlErrorString(status).decode()}")

    def read(self) -> Reading:
        reasons = self._get("CurrentClocksEventReasons", kind=ctypes.c_ulonglong) or 0
        return Reading(
            limit_watts=self._watts("EnforcedPowerLimit"),
            default_watts=self._watts("PowerManagementDefaultLimit"),
            drawn_watts=self._watts("PowerUsage"),
            mhz=self._get("ClockInfo", _CLOCK_SM),
            too_hot=bool(reasons & _THERMAL_SLOWDOWN),
            braked=bool(reasons & _HARDWARE_SLOWDOWN),
            link=self._link("Curr"),
            best_link=self._link("Max"),
        )

    def _watts(self, name: str) -> int | None:
        milliwatts = self._get(name)
        return round(milliwatts / 1000) if milliwatts else None

    def _link(self, which: str) -> Link | None:
        generation, width = self._get(f"{which}PcieLinkGeneration"), self._get(f"{which}PcieLinkWidth")
        return Link(generation, width) if generation and width else None

    def _get(
        self, name: str, *arguments: int, kind: type[ctypes.c_uint | ctypes.c_ulonglong] = ctypes.c_uint
    ) -> int | None:
        value = kind()
        status = getattr(self._library, f"nvmlDeviceGet{name}")(self._card, *arguments, ctypes.pointer(value))
        return None if status else value.value or None
