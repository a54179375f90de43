"""Reads a card's sensors while it decodes.

Under a power limit the GPU clock depends on the kind of work, so the card runs real decoding and not a stress test.
"""

import time
from contextlib import closing
from dataclasses import replace

from ampflash.doctor.comparison import TREE_ROWS
from ampflash.doctor.nvml import Reading, Sensors
from ampflash.doctor.tiny_gemma import tiny_gemma
from ampflash.engine.replies import events_of
from ampflash.engine.runner import Runner
from ampflash.specs import DFlashSpec, EngineSpec, Request

SETTLING_SECONDS = 2.0  # decode this long before the first reading, so that the clock settles under the power limit
_READINGS = 9
_REQUEST = Request(id=0, prompt=(1, 2, 3), max_tokens=400, temperature=1.0, top_k=64, tree_rows=TREE_ROWS)


def wide_gemma(card: int) -> EngineSpec:
    """A six-layer random model as wide as Gemma-4-31B. It draws as much power as the 31B, but needs under 3 GiB."""
    spec = tiny_gemma((card,))
    target, drafter = spec.target, spec.drafter
    assert isinstance(drafter, DFlashSpec)
    decoder = replace(target.decoder, hidden_size=5376, intermediate_size=21504, layers=3 * target.decoder.layers)
    drafter_decoder = replace(drafter.decoder, hidden_size=decoder.hidden_size, layers=drafter.decoder.layers[-1:])
    return replace(spec, target=replace(target, decoder=decoder), drafter=replace(drafter, decoder=drafter_decoder))


def read_under_load(card: int, sensors: Sensors) -> Reading:
    """Reads the sensors several times while the card decodes, and returns the reading with the median clock."""
    readings: list[Reading] = []
    with closing(Runner(wide_gemma(card))) as runner:
        due = time.monotonic() + SETTLING_SECONDS
        while len(readings) < _READINGS:
            with closing(events_of(runner, _REQUEST)) as events:
                for _ in events:
                    if time.monotonic() >= due:
                        readings.append(sensors.read())
                        due = time.monotonic() + SETTLING_SECONDS / 16
                    if len(readings) == _READINGS:
                        break
    return sorted(readings, key=lambda reading: reading.mhz or 0)[_READINGS // 2]
