"""Checks the links between cards: the driver's peer-to-peer copies, and NCCL."""

import ctypes
import os
import random

from ampflash import _native
from ampflash.doctor.findings import Check, Finding, Status
from ampflash.startup.devices import nccl_library

BAD_LINK_ADVICE = "Some machines grant peer access that does not work. Set NCCL_P2P_DISABLE=1 to do without it."
_COPY_BYTES = 32 * 2**20
_PAGE_BYTES = 4096


def avoids_peer_access() -> bool:
    """Whether the engine avoids peer-to-peer copies. It makes them only through NCCL, so NCCL's setting decides."""
    return os.environ.get("NCCL_P2P_DISABLE") == "1"


def check_copy(source: int, destination: int) -> Check[None]:
    subject = f"copy {source} > {destination}"
    sent = random.Random(f"{source} {destination}").randbytes(_COPY_BYTES)
    copy = _native.copy_between_cards(source, destination, sent)
    arrived = copy.arrived
    way = "by peer access" if copy.direct else "within the card" if source == destination else "through host memory"
    pages = [slice(start, start + _PAGE_BYTES) for start in range(0, _COPY_BYTES, _PAGE_BYTES)]
    if wrong := sum(sent[page] != arrived[page] for page in pages):
        advice = BAD_LINK_ADVICE if copy.direct else "See `dmesg`, and check the card, its slot and any riser."
        yield Finding(Status.FAILED, subject, f"{wrong:,} of {len(pages):,} pages did not arrive {way}. {advice}")
    else:
        speed = f"{_COPY_BYTES / copy.seconds / 1e9:.1f} GB/s"
        yield Finding(Status.OK, subject, f"{_COPY_BYTES >> 20} MiB arrived intact {way}, at {speed}")


def check_nccl(needed: bool) -> Check[None]:
    """Checks only that NCCL loads. Its all-reduce is tested by self_test.py, if there are several cards."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(nccl_library()).ncclGetVersion(ctypes.byref(version))
    except OSError as error:
        text = f"Did not load ({error}). Only several cards need it: pip install nvidia-nccl-cu13"
        yield Finding(Status.FAILED if needed else Status.INFO, "NCCL", text)
        return
    name = f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"
    yield Finding(Status.OK, "NCCL", f"{name} loads{'' if needed else '; only several cards need it'}")
