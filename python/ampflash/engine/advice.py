"""Warnings about an engine that works, but worse than its user would expect."""

import logging
import math
import time

from ampflash import _native
from ampflash.specs import EngineSpec
from ampflash.startup.devices import CPU
from ampflash.startup.short_context import SHORT_CONTEXT

logger = logging.getLogger(__name__)

_WATCHED_ROUNDS = 512
# The acceptance rate is judged every _WATCHED_ROUNDS rounds, but not until this many of the rounds had drafts. Many
# rounds may have none, because the engine stops drafting when plain decoding is faster.
_FEWEST_DRAFTED_ROUNDS = 32
COLLAPSED_TOKENS_PER_ROUND = 1.2
COLLAPSE_CAUSES = (
    "Likely causes: a drafter trained for another model or fine-tune, a wrong embedding_scale, a very high "
    "temperature, or prompts unlike its training, such as very long ones or those without the chat template."
)
_QUIET_SECONDS = 600


def note_limits(spec: EngineSpec, plan: _native.MemoryPlan) -> None:
    if plan.max_running < spec.max_num_seqs:
        logger.info(
            "--max-num-seqs %d is capped at %d, the most that run at once; the rest wait.",
            *(spec.max_num_seqs, plan.max_running),
        )
    if not spec.max_model_len and plan.max_model_len < min(SHORT_CONTEXT, spec.target.max_positions):
        logger.warning(
            "Only %s tokens of context fit, and longer requests will be refused. For more, %s.",
            *(f"{plan.max_model_len:,}", ", or ".join(_ways_to_more_context(spec))),
        )


def _ways_to_more_context(spec: EngineSpec) -> list[str]:
    # If --kv-cache-memory-bytes fixes the KV cache's size, freeing memory elsewhere adds no context.
    shares_memory, on_cards = not spec.kv_cache_bytes, CPU not in spec.devices
    ways = {
        "raise --kv-cache-memory-bytes": not shares_memory,
        "raise --gpu-memory-limit": shares_memory and spec.memory_limit_bytes > 0,
        "raise --gpu-memory-utilization": shares_memory and on_cards and spec.memory_utilization < 1,
        "pass --kv-cache-dtype int8_per_token_head": spec.cache_precision == "bf16",
        "pass --kv-cache-dtype int4_per_token_head": spec.cache_precision in ("int8", "fp8"),
        "leave out --kv-cache-dtype-skip-layers": bool(spec.unquantized_cache_layers),
        "lower --max-num-batched-tokens": shares_memory,
        "add cards with --tensor-parallel-size": on_cards,
    }
    return [way for way, applies in ways.items() if applies]


class AcceptanceWatch:
    """Warns when few drafts are accepted. A mismatched drafter changes no answer, so nothing else would reveal it."""

    def __init__(self) -> None:
        self._rounds = self._drafted_rounds = self._accepted = 0
        self._last_warning = -math.inf

    def record(self, drafted: int, accepted: int) -> None:
        self._rounds += 1
        self._drafted_rounds += drafted > 0
        self._accepted += accepted
        if self._rounds < _WATCHED_ROUNDS or self._drafted_rounds < _FEWEST_DRAFTED_ROUNDS:
            return
        rounds, tokens_per_round = self._drafted_rounds, 1 + self._accepted / self._drafted_rounds
        self._rounds = self._drafted_rounds = self._accepted = 0
        now = time.monotonic()
        if tokens_per_round < COLLAPSED_TOKENS_PER_ROUND and now - self._last_warning > _QUIET_SECONDS:
            self._last_warning = now
            logger.warning(
                "Acceptance has collapsed: %.2f tokens a round over the last %d rounds with drafts, so the drafter "
                "gains little. %s If it lasts, leave out --speculative-config.",
                *(tokens_per_round, rounds, COLLAPSE_CAUSES),
            )
