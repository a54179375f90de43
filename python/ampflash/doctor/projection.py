"""Estimates Gemma-4-31B's speed on one or two RTX 3090s.

Every estimate is a range, from a fast (optimistic) end to a slow end. A constant that is a pair holds its values for
(fast end, slow end). docs/projection.md shows the results and each constant's source.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

Ends = tuple[float, float]
FAST, SLOW = 0, 1

# Measured with ampflash on an H100, for a decoding round of 16 rows (tokens) at 1K of context. Update these together.
H100_ROUND_SECONDS = 8.84e-3  # the whole round, including kernels other than matmuls
H100_LAUNCH_SECONDS = 5.1e-6  # a matmul launch's overhead beyond reading its weights
MATMUL_LAUNCHES = 268
H100_READ_RATE, H100_MHZ = 3207e9, 1980
# The fraction of a card's memory bandwidth that a matmul reaches, as measured at 1 row (fast end) and 16 (slow end).
READ_SHARES = (0.97, 0.93)
# Instructions per weight in the sm_86 matmul kernels, by precision and then by batch size in tokens.
INSTRUCTIONS_PER_WEIGHT = {"bf16": {16: 2.32, 32: 2.80}, "fp16": {16: 3.35, 32: 4.88}, "int8": {16: 1.38, 32: 1.94}}
# How often two cards all-reduce in one round, and how often they exchange their lists of likeliest tokens.
ALL_REDUCES, CANDIDATE_EXCHANGES = 131, 2

# Measured on RTX 3090s by others.
STOCK_MHZ = 1560
MHZ_BY_POWER = {
    "stock power": (STOCK_MHZ, STOCK_MHZ),
    "290 W": (1380, 1380),
    "230 to 250 W": (975, 825),
    "220 W": (750, 675),
}
READ_RATE_BY_MHZ = {750: 777e9, 1380: 854e9}
BF16_PEAKS, INT8_PEAK, INT8_MATMUL_RATES = (71e12, 68e12), 335e12, (119e12, 93e12)
# Maps an all-reduce's size in bytes to its time in seconds, over PCIe 3.0 x16 without peer-to-peer access. Over x4 it
# takes twice as long.
ALL_REDUCE_SECONDS = {
    20 << 10: (12e-6, 24e-6),
    80 << 10: (33e-6, 38e-6),
    320 << 10: (75e-6, 78e-6),
    20 << 20: (3.4e-3, 3.4e-3),
}
TOKENS_PER_ROUND = {"prose": (3.0, 3.0), "code": (5.2, 4.1)}

# From the 3090's data sheet. TENSOR_CYCLES is the clock cycles that one tensor core takes to multiply 16 x 16 weights
# by 8 tokens.
MULTIPROCESSORS, TENSOR_CYCLES = 82, {"bf16": 32, "fp16": 16, "int8": 8}
PEAK_READ_RATE = 936e9

# Guesses: the fraction of their peak that tensor cores reach, the cycles to issue one instruction, and L2's bandwidth.
TENSOR_SHARE, ISSUE_CYCLES, L2_BYTES_PER_CYCLE = 0.85, 2, 1180

HIDDEN, VOCABULARY, LAYERS = 5376, 262144, 60
TILE, TILE_BYTES = 128, 8448  # a tile holds the int4 weights of 128 outputs by 128 inputs, and their scales


def _layer_weights(projected: int, attended: int, width: int) -> int:
    return HIDDEN * (projected + attended + 3 * width)


TARGET_WEIGHTS = 50 * _layer_weights(16384, 8192, 21504) + 10 * _layer_weights(18432, 16384, 21504)
# The drafter's weight count: five layers, their K and V projections of the context, and the matrix that combines six of
# the target's hidden states.
DRAFTER_WEIGHTS = 5 * (_layer_weights(10240, 8192, 10752) + 2048 * HIDDEN) + 6 * HIDDEN * HIDDEN
# The LM head counts twice, as the target and the drafter both read it.
TILES = (TARGET_WEIGHTS + DRAFTER_WEIGHTS + 2 * VOCABULARY * HIDDEN) / TILE**2
# The bytes that a decoding round moves besides those tiles. The three terms are:
# - the KV cache;
# - the logits: each of the 2 models writes or reads them 4 times, for 16 rows, at 4 bytes a logit;
# - the second int4 half of the LM head's 8-bit weights (TILES counts the first). It is read only for each row's
#   likeliest tokens: 16 rows, with about 256 tokens for the target and 64 for the drafter.
OTHER_BYTES = 0.93e9 + 2 * 4 * 16 * VOCABULARY * 4 + 16 * (256 + 64) * HIDDEN / 2
H100_OTHER_KERNELS_SECONDS = (
    H100_ROUND_SECONDS
    - H100_LAUNCH_SECONDS * MATMUL_LAUNCHES
    - (TILES * TILE_BYTES / READ_SHARES[SLOW] + OTHER_BYTES) / H100_READ_RATE
)


class Link(NamedTuple):
    generation: int
    width: int

    def __str__(self) -> str:
        return f"PCIe {self.generation}.0 x{self.width}"

    @property
    def slowdown(self) -> float:
        """An all-reduce's time relative to PCIe 3.0 x16. It is 1 for faster links too, as none was measured."""
        lanes = min(16, self.width * 2.0 ** (self.generation - 3))  # PCIe 3.0 lanes; each generation is twice as fast
        return 2 / 3 + 16 / 3 / lanes  # a fixed cost plus the transfer, fitted to give 1 for 16 lanes and 2 for 4 lanes


WIDE_LINK, NARROW_LINK = Link(3, 16), Link(3, 4)


class Machine(NamedTuple):
    mhz: Ends  # the SM clock while decoding
    link: Link | None = None  # the PCIe link between two cards, or None for a single card


def round_parts(machine: Machine, arithmetic: str, end: int, rows: int = 16) -> dict[str, float]:
    """Breaks a decoding round's time into parts, in seconds. `end` is FAST or SLOW.

    The first four parts are lower bounds on the matmuls' time. "In all" is the largest of them plus the other parts.
    """
    mhz, cards = machine.mhz[end], 2 if machine.link else 1
    tiles, hertz, read_rate = TILES / cards, mhz * 1e6, _interpolate(READ_RATE_BY_MHZ, mhz)
    seconds_per_tile_cycle = tiles / MULTIPROCESSORS / hertz  # a round's time if an SM spent one cycle on each tile
    is_int8 = arithmetic == "int8"
    tensor_share = INT8_MATMUL_RATES[SLOW] / INT8_PEAK if is_int8 and end == SLOW else TENSOR_SHARE
    bounds = {
        "Memory": tiles * TILE_BYTES / read_rate / READ_SHARES[end],
        "L2": tiles * (TILE_BYTES + rows * TILE * (1 if is_int8 else 2)) / L2_BYTES_PER_CYCLE / hertz,
        # A tile is 64 blocks of 16 x 16 weights, so each of an SM's four tensor cores takes 16 blocks. One
        # operation multiplies a block by 8 rows, so a core runs 16 * rows / 8 = 2 * rows operations.
        "Tensor cores": seconds_per_tile_cycle * 2 * rows * TENSOR_CYCLES[arithmetic] / tensor_share,
        # An SM's four warps (128 threads) share a tile, so each thread unpacks TILE weights.
        "Issue": seconds_per_tile_cycle * TILE * INSTRUCTIONS_PER_WEIGHT[arithmetic][rows] * ISSUE_CYCLES,
    }
    # Launches and small kernels are bound by latency, so a second card does not shorten them. They take as long as on
    # the H100 at the fast end, and are scaled by the ratio of the clocks at the slow end.
    slowdown = H100_MHZ / mhz if end == SLOW else 1
    added = {
        "Launches": H100_LAUNCH_SECONDS * MATMUL_LAUNCHES * slowdown,
        "Other kernels": H100_OTHER_KERNELS_SECONDS * slowdown + OTHER_BYTES / cards / read_rate,
        "PCIe": 0.0,
    }
    if link := machine.link:
        sums, exchange = all_reduce_seconds(rows * HIDDEN * 2, link, end), all_reduce_seconds(0, link, end)
        added["PCIe"] = ALL_REDUCES * sums + CANDIDATE_EXCHANGES * exchange
    return bounds | added | {"In all": max(bounds.values()) + sum(added.values())}


def round_seconds(machine: Machine, arithmetics: tuple[str, ...] = ("bf16", "fp16")) -> Ends:
    """A decoding round's (fast, slow) time in the fastest of `arithmetics`. The default omits int8, as it is lossy."""
    fast, slow = (min(round_parts(machine, each, end)["In all"] for each in arithmetics) for end in (FAST, SLOW))
    return fast, slow


def round_seconds_by_bandwidth(peak_bytes_per_second: float, *, paired: bool) -> float:
    """Roughly estimates a decoding round on any card or pair, by scaling a 3090's matmul time by bandwidth."""
    parts = round_parts(Machine((STOCK_MHZ, STOCK_MHZ), WIDE_LINK if paired else None), "fp16", SLOW)
    fixed = parts["Launches"] + parts["Other kernels"] + parts["PCIe"]
    return fixed + (parts["In all"] - fixed) * PEAK_READ_RATE / max(peak_bytes_per_second, 1)


def tokens_per_second(seconds: Ends, text: str = "prose") -> str:
    """Tokens a second as a range such as "110 to 120", given a round's time. Both ends round down to multiples of 5."""
    low, high = (5 * int(TOKENS_PER_ROUND[text][end] / seconds[end] / 5) for end in (SLOW, FAST))
    return f"{low} to {high}" if low != high else f"about {low}"


def prefill_rate(link: Link | None, arithmetic: str, end: int) -> float:
    """Projected prefill tokens a second. The fast estimate assumes that all-reduces fully overlap the matmuls."""
    float_rate = BF16_PEAKS[end] * TENSOR_SHARE * TENSOR_CYCLES["bf16"] / TENSOR_CYCLES[arithmetic]
    matmuls = 2 * TARGET_WEIGHTS / (INT8_MATMUL_RATES[end] if arithmetic == "int8" else float_rate)
    if link is None:
        return 1 / matmuls
    rows = 1024
    sums = 2 * LAYERS * all_reduce_seconds(rows * HIDDEN * 2, link, end) / rows
    return 1 / (max(matmuls / 2, sums) if end == FAST else matmuls / 2 + sums)


def all_reduce_seconds(size: int, link: Link, end: int) -> float:
    return link.slowdown * _interpolate({known: ends[end] for known, ends in ALL_REDUCE_SECONDS.items()}, size)


def _interpolate(points: Mapping[int, float], x: float) -> float:
    """Interpolates linearly between `points`. Outside their range, returns the nearest point's value."""
    for left, right in pairwise(sorted(points)):
        if x < right:
            return points[left] + (points[right] - points[left]) * max(x - left, 0) / (right - left)
    return points[max(points)]
