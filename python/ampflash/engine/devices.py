"""Gives each rank a card, or the CPU."""

import logging
import os
from importlib import metadata

from ampflash.engine.options import EngineOptions
from ampflash.errors import StartupError

logger = logging.getLogger(__name__)

CPU = -1


def choose_devices(options: EngineOptions) -> tuple[int, ...]:
    ranks = options.tensor_parallel_size
    if options.devices is not None and len(options.devices) != ranks:
        raise StartupError(
            f"--devices names {len(options.devices)} card(s) but --tensor-parallel-size is {ranks}. "
            "Name one card for each rank."
        )
    if options.device == "cpu":
        if options.devices is not None:
            raise StartupError("--devices names CUDA cards, so it does not go with --device cpu. Leave one out.")
        return (CPU,) * ranks

    if len(set(options.devices or range(ranks))) > 1:
        prepare_for_several_cards()

    from ampflash import _native  # configs can be read without the compiled engine

    try:
        cards = _native.cards()
        absence = "" if cards else "none is visible"
    except _native.Error as error:
        cards, absence = [], str(error).rstrip(".")
    if not cards:
        if options.device == "cuda" or options.devices is not None:
            raise StartupError(
                f"No CUDA card can be used: {absence}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu."
            )
        logger.warning("Running on the CPU, which is slow, as no CUDA card can be used: %s.", absence)
        return (CPU,) * ranks

    if options.devices is None and ranks > len(cards):
        shared = ",".join(str(rank * len(cards) // ranks) for rank in range(ranks))
        raise StartupError(
            f"--tensor-parallel-size {ranks} needs {ranks} cards, and {len(cards)} can be seen. "
            f"Lower it, or let ranks share a card with --devices {shared}."
        )
    devices = tuple(options.devices or range(ranks))
    for device in devices:
        if not 0 <= device < len(cards):
            raise StartupError(f"--devices names card {device}, but the visible cards are 0 to {len(cards) - 1}.")
        if cards[device].compute_capability < (8, 0):
            raise StartupError(
                f"Card {device} ({cards[device].name}) is older than Ampere. Choose another with --devices, "
                "or pass --device cpu."
            )
    return devices


def prepare_for_several_cards() -> None:
    """Call before CUDA starts. Loading a kernel on first use can deadlock with another rank's waiting NCCL kernel."""
    os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")


def nccl_library() -> str:
    """The copy that pip installed; without that package, the one on the system's library path."""
    try:
        return str(metadata.distribution("nvidia-nccl-cu13").locate_file("nvidia/nccl/lib/libnccl.so.2"))
    except metadata.PackageNotFoundError:
        return "libnccl.so.2"
