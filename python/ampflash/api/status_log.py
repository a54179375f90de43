"""Logs throughput and queue status periodically. The lines have vLLM's format, so that scripts for vLLM parse them."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from ampflash.engine.runner import Runner
from ampflash.generation.steps import Step

logger = logging.getLogger(__name__)

_BUSY_SECONDS = 10.0
# The engine counts as idle only after this long without a step, so that back-to-back requests share one log line.
_IDLE_SECONDS = 0.5


@dataclass
class _Interval:
    began: float
    last_step: float
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    drafted: int = 0
    rounds_by_accepted: Counter[int] = field(default_factory=Counter)


class StatusLog:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._interval: _Interval | None = None
        self._previous_end = 0.0
        self._hit_rate = 0.0  # prefix cache hit rate of the latest interval that had prompts
        self._lock = threading.Lock()

    def record(self, step: Step) -> None:
        now = time.monotonic()
        with self._lock:
            began = max(now - step.seconds_since_previous, self._previous_end)
            interval = self._interval = self._interval or _Interval(began, now)
            interval.last_step = now
            interval.prompt_tokens += step.prompt_tokens
            interval.cached_tokens += step.cached_tokens
            interval.new_tokens += len(step.deltas)
            if step.drafted:
                interval.drafted += step.drafted
                interval.rounds_by_accepted[step.accepted] += 1

    def tick(self) -> None:
        """Logs the status every ten seconds while the engine is busy, and once when it becomes idle."""
        now = time.monotonic()
        with self._lock:
            interval = self._interval
            if interval is None:
                return
            idle = not self._runner.unfinished and now - interval.last_step > _IDLE_SECONDS
            if not idle and now - interval.began < _BUSY_SECONDS:
                return
            self._interval, self._previous_end = None, interval.last_step
        seconds = max(interval.last_step - interval.began, 1e-6)
        stats = self._runner.stats()
        if interval.prompt_tokens:
            self._hit_rate = interval.cached_tokens / interval.prompt_tokens
        logger.info(
            f"Avg prompt throughput: {(interval.prompt_tokens - interval.cached_tokens) / seconds:.1f} tokens/s, "
            f"Avg generation throughput: {interval.new_tokens / seconds:.1f} tokens/s, "
            f"Running: {stats.running} reqs, Waiting: {stats.waiting} reqs, "
            f"GPU KV cache usage: {stats.cache_usage:.1%}, Prefix cache hit rate: {self._hit_rate:.1%}"
        )
        if interval.drafted and self._runner.spec.drafter:
            logger.info(_speculation_line(interval, seconds, self._runner.spec.drafter.depth))


def _speculation_line(interval: _Interval, seconds: float, depth: int) -> str:
    rounds = interval.rounds_by_accepted.total()
    places = range(max(depth, *interval.rounds_by_accepted))
    reached = [sum(n for count, n in interval.rounds_by_accepted.items() if count > place) for place in places]
    accepted = sum(reached)
    return (
        f"SpecDecoding metrics: Mean acceptance length: {1 + accepted / rounds:.2f}, "
        f"Accepted throughput: {accepted / seconds:.2f} tokens/s, "
        f"Drafted throughput: {interval.drafted / seconds:.2f} tokens/s, "
        f"Accepted: {accepted} tokens, Drafted: {interval.drafted} tokens, "
        f"Per-position acceptance rate: {', '.join(f'{count / rounds:.3f}' for count in reached)}, "
        f"Avg Draft acceptance rate: {accepted / interval.drafted:.1%}"
    )
