"""Reads the cards' free memory in a child process, as the query creates a CUDA context that holds memory until exit."""

import json
import subprocess
import sys
from collections.abc import Collection
from typing import NamedTuple

from ampflash import _native

# The engine leaves up to 1.5 GiB of a card free for other programs, so that much is not usable. Only 1 GiB is
# subtracted from the measured free memory, because the child process's CUDA context already takes 0.5 GiB out of it.
_SPARE_BYTES = 2**30


class UsableCard(NamedTuple):
    usable_bytes: int
    peak_bytes_per_second: float


def usable_cards(utilization: float, candidates: Collection[int]) -> dict[int, UsableCard]:
    """Returns the usable cards by CUDA ordinal. Only `candidates` are tried, or all cards if that is empty."""
    command = [sys.executable, "-m", __name__, str(utilization), *map(str, candidates)]
    answer = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    return {index: UsableCard(*card) for index, *card in map(json.loads, answer.splitlines())}


def _report(utilization: float, candidates: Collection[int]) -> None:
    try:
        cards = _native.cards()
    except _native.Error:  # report no cards; the engine's start-up tells the user why
        return
    for index, card in enumerate(cards):
        if card.compute_capability < _native.oldest_capability() or (candidates and index not in candidates):
            continue
        try:
            free = _native.free_bytes(index)
        except _native.Error:  # the card is too full for a CUDA context
            continue
        share = int(utilization * card.total_bytes)
        spare = min(_SPARE_BYTES, card.total_bytes - share)
        print([index, min(free - spare, share), card.peak_bytes_per_second], flush=True)


if __name__ == "__main__":
    _report(float(sys.argv[1]), [int(card) for card in sys.argv[2:]])
