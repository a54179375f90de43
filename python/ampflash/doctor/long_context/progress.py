"""Estimates the long-context check's progress and remaining time."""

from collections.abc import Sequence
from typing import NamedTuple

from ampflash.specs import TargetSpec
from ampflash.specs.models import AnyLayerSpec, DeltaNetLayerSpec, ExpertsSpec

_BAR_WIDTH = 15


class Progress(NamedTuple):
    share: float
    seconds_left: float

    def __str__(self) -> str:
        bar = "#" * round(_BAR_WIDTH * self.share)
        return f"[{bar:.<{_BAR_WIDTH}}] {self.share:4.0%}, {self.time_left} left"

    @property
    def time_left(self) -> str:
        minutes = round(self.seconds_left / 60)
        return f"about {minutes:,} minutes" if minutes > 1 else "a minute or so"


def _mixer_width(layer: AnyLayerSpec) -> int:
    """The number of weights in the layer's attention or Gated DeltaNet projections, divided by the hidden size."""
    if isinstance(layer, DeltaNetLayerSpec):
        return (2 * layer.key_heads + 3 * layer.value_heads) * layer.head_dim
    return ((2 + layer.gated_output) * layer.heads + 2 * layer.kv_heads) * layer.head_dim


def _routed_width(layer: AnyLayerSpec) -> int:
    block = layer.feed_forward
    return block.chosen * block.width if isinstance(block, ExpertsSpec) else 0


class Workload:
    """Measures progress in multiplications, not tokens: attention makes a late token cost several times as much."""

    def __init__(self, target: TargetSpec, lengths: Sequence[int]) -> None:
        decoder = target.decoder
        widths = (
            3 * (decoder.intermediate_size + _routed_width(layer)) + _mixer_width(layer) for layer in decoder.layers
        )
        self._per_token = decoder.hidden_size * (sum(widths) + target.vocab_size)
        attention = decoder.attention_layers().values()
        self._per_key = sum(2 * layer.heads * layer.head_dim for layer in attention if not layer.window)
        self._runs = [self._work(length) for length in lengths]

    def progress(self, run: int, position: int, loading_seconds: float, reading_seconds: float) -> Progress:
        """The whole check's progress, when run number `run` has reached token `position`.

        `loading_seconds` and `reading_seconds` are that run's times so far. Later runs are assumed to be equally fast.
        """
        work, total = self._work(position), sum(self._runs)
        done = sum(self._runs[:run]) + work
        later_runs = len(self._runs) - run - 1
        return Progress(done / total, (total - done) * reading_seconds / work + later_runs * loading_seconds)

    def _work(self, tokens: int) -> float:
        return tokens * (self._per_token + self._per_key * tokens / 2)
