"""Reads the cards' free memory in a process of its own: asking opens a card, which holds memory until exit."""

import json
import subprocess
import sys
from collections.abc import Collection

from ampflash import _native


def usable_bytes(utilization: float, candidates: Collection[int]) -> dict[int, int]:
    """By card, for those that can be opened and run the engine. With no candidates, every card is one."""
    command = [sys.executable, "-m", __name__, str(utilization), *map(str, candidates)]
    answer = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    return dict(map(json.loads, answer.splitlines()))


def _report(utilization: float, candidates: Collection[int]) -> None:
    try:
        cards = _native.cards()
    except _native.Error:  # choose_devices gives the reason
        return
    for index, card in enumerate(cards):
        if card.compute_capability < _native.OLDEST_CAPABILITY or (candidates and index not in candidates):
            continue
        try:
            print([index, min(_native.free_bytes(index), int(utilization * card.total_bytes))], flush=True)
        except _native.Error:  # too full to open
            continue


if __name__ == "__main__":
    _report(float(sys.argv[1]), [int(card) for card in sys.argv[2:]])
