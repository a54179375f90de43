"""Assigns a GPU, or the CPU, to each tensor-parallel rank."""

import logging
import os
from collections.abc import Iterable
from importlib import metadata

from ampflash import _native
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.specs import EngineSpec

logger = logging.getLogger(__name__)

CPU = -1
GIB = 2**30

_LARGEST_CPU_FALLBACK_BYTES = 8 * 10**9
_WITHOUT_CARDS = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu."


def check_placement(options: EngineOptions) -> None:
    """Validates --devices without querying the GPUs."""
    ranks, devices = options.tensor_parallel_size, options.devices
    if devices is None:
        return
    if len(devices) != ranks:
        raise StartupError(
            f"--devices names {len(devices)} card(s) but --tensor-parallel-size is {ranks}. "
            "Name one card for each rank."
        )
    if options.device == "cpu":
        raise StartupError("--devices names CUDA cards, so it does not go with --device cpu. Leave one out.")


def prepare_cuda(devices: Iterable[int]) -> None:
    """Sets CUDA's environment variables. Must be called before CUDA is initialised."""
    if len(set(devices)) > 1:
        # Load all kernels at start-up: loading one on first use can deadlock with another rank's waiting NCCL kernel.
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")


def visible_cards(options: EngineOptions) -> tuple[list[_native.Card], str]:
    """Returns the visible cards, and an explanation to show if that list is empty.

    This initialises CUDA, but creates no CUDA context.
    """
    prepare_cuda(options.devices or range(options.tensor_parallel_size))
    try:
        return _native.cards(), "none is visible"
    except _native.Error as error:
        return [], str(error).rstrip(".")


def choose_devices(options: EngineOptions) -> tuple[int, ...]:
    check_placement(options)
    ranks = options.tensor_parallel_size
    if options.device == "cpu":
        return (CPU,) * ranks

    cards, absence = visible_cards(options)
    if not cards:
        if options.device == "cuda" or options.devices is not None or ranks > 1:
            raise StartupError(f"No CUDA card can be used: {absence}. {_WITHOUT_CARDS}")
        return (CPU,)

    if options.devices is None and ranks > len(cards):
        raise StartupError(
            f"--tensor-parallel-size {ranks} needs {ranks} cards, and {len(cards)} can be seen. "
            f"Lower it, or put every rank on one card with --devices {','.join('0' * ranks)}."
        )
    devices = tuple(options.devices or range(ranks))
    try:
        _native.check_cards(devices, cards)
    except _native.Error as error:
        raise StartupError(f"{error}.") from None
    return devices


def check_cpu_fallback(options: EngineOptions, weight_bytes: int) -> None:
    """Warns that no GPU was found, so the CPU is used. Raises if the model is so large that it would seem to hang."""
    absence = visible_cards(options)[1]
    if weight_bytes > _LARGEST_CPU_FALLBACK_BYTES:
        raise StartupError(
            f"No CUDA card can be used: {absence}. With {weight_bytes / 1e9:.1f} GB of weights, the model would be "
            f"very slow on the CPU. {_WITHOUT_CARDS}"
        )
    logger.warning("Running on the CPU, which is slow, as no CUDA card can be used: %s.", absence)


def describe_devices(spec: EngineSpec) -> str:
    devices = spec.devices
    if CPU in devices:
        place = "the CPU"
    else:
        cards = _native.cards()
        place = " and ".join(f"{cards[card].name} (card {card})" for card in dict.fromkeys(devices))
    return place if len(devices) == 1 else f"{place}, in {len(devices)} ranks"


def nccl_library() -> str:
    """The path of the NCCL that pip installed, or else a name to look up on the system's library path."""
    try:
        return str(metadata.distribution("nvidia-nccl-cu13").locate_file("nvidia/nccl/lib/libnccl.so.2"))
    except metadata.PackageNotFoundError:
        return EngineSpec.nccl_library
