"""Converts a config's RoPE settings into one frequency for each pair of dimensions."""

import math
from itertools import chain, repeat
from typing import Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from ampflash.schema import Schema


class Rope(Schema):
    rope_type: Literal["default", "proportional", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(default=10_000.0, gt=1)
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt
    divisors: tuple[PositiveFloat, ...] = ()  # one for each frequency. GGUF files store llama3's scaling in this form.
    # Only for rope_type llama3
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # Only for rope_type yarn
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True

    def frequencies(self, head_dim: int) -> tuple[float, ...]:
        pairs = head_dim // 2
        rotated = int(self.partial_rotary_factor * pairs) if self.rope_type == "proportional" else pairs
        unscaled = [self.rope_theta ** (-pair / pairs) if pair < rotated else 0.0 for pair in range(pairs)]
        shares = (self._interpolated_share(pair, frequency, pairs) for pair, frequency in enumerate(unscaled))
        scaled = (f * (1 - share + share / self.factor) for f, share in zip(unscaled, shares, strict=True))
        return tuple(f / divisor for f, divisor in zip(scaled, chain(self.divisors, repeat(1.0)), strict=False))

    def magnitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def scaled_context(self) -> int:
        """The context length after RoPE scaling. A config's max_position_embeddings often gives the unscaled one."""
        stretch = self.factor if self.rope_type in ("linear", "yarn") else 1
        return int(self.original_max_position_embeddings * stretch)

    def _interpolated_share(self, pair: int, frequency: float, pairs: int) -> float:
        """How far a pair is interpolated: 0 keeps its frequency, and 1 divides the frequency by `factor`."""
        trained = self.original_max_position_embeddings
        match self.rope_type:
            case "default":
                return 0.0
            case "llama3":
                return 1 - _ramp(trained * frequency / math.tau, self.low_freq_factor, self.high_freq_factor)
            case "yarn":
                # The indices of the pairs that make beta_fast and beta_slow rotations over the trained context.
                first, last = (
                    pairs * math.log(trained / (rotations * math.tau), self.rope_theta)
                    for rotations in (self.beta_fast, self.beta_slow)
                )
                if self.truncate:
                    first, last = math.floor(first), math.ceil(last)
                return _ramp(pair, max(first, 0), min(last, 2 * pairs - 1))
        return 1.0


def _ramp(value: float, low: float, high: float) -> float:
    return float(value > low) if low == high else min(max((value - low) / (high - low), 0.0), 1.0)
