"""Prometheus metrics. They have vLLM's names, so that dashboards and benchmarks made for vLLM work unchanged."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ampflash.engine.runner import Runner
from ampflash.generation.steps import Step, Totals

_LABELS = ("engine", "model_name")
_TOKENS = tuple(first * 10**power for power in range(6) for first in (1, 2, 5))
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_SLEEP_STATES = {None: "awake", 1: "weights_offloaded", 2: "discard_all"}  # by sleep level


class Metrics:
    def __init__(self, runner: Runner, model_name: str) -> None:
        self._runner = runner
        self._registry = registry = CollectorRegistry()
        labels = ("0", model_name)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"vllm:{name}", meaning, _LABELS, registry=registry).labels(*labels)

        def counters(name: str, meaning: str, label: str, usual: Iterable[object]) -> Callable[[object], Counter]:
            """Makes a counter with one extra label, and returns a function from the label's value to its series.

            The series for the `usual` values are exported from the start, and others once they occur.
            """
            family = Counter(f"vllm:{name}", meaning, (*_LABELS, label), registry=registry)
            series = cache(partial(family.labels, *labels))
            for value in usual:
                series(value)
            return series

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"vllm:{name}", meaning, _LABELS, registry=registry).labels(*labels)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(f"vllm:{name}", meaning, _LABELS, registry=registry, buckets=buckets).labels(*labels)

        self._running = gauge("num_requests_running", "Requests in the engine's batch.")
        self._waiting = gauge("num_requests_waiting", "Requests in the queue.")
        self._cache_usage = gauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.")
        sleep_state = Gauge(
            "vllm:engine_sleep_state",
            "1 for the state that the engine is in.",
            (*_LABELS, "sleep_state"),
            registry=registry,
        )
        self._sleep_states = {level: sleep_state.labels(*labels, name) for level, name in _SLEEP_STATES.items()}
        self._preemptions = counter("num_preemptions", "Requests put back in the queue to free the cache.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens read.")
        self._new_tokens = counter("generation_tokens", "Tokens generated.")
        self._looked_up = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._found = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._disk_used = gauge("disk_cache_bytes", "Size of the disk cache's folder.")
        self._disk_found = counter("external_prefix_cache_hits", "Prompt tokens read from the disk cache.")
        self._disk_written = counter("disk_cache_written_bytes", "Bytes written to the disk cache.")
        self._finished = counters("request_success", "Finished replies.", "finished_reason", ["stop", "length"])
        self._first_token = histogram("time_to_first_token_seconds", "From submission to the first token.")
        self._between = histogram("inter_token_latency_seconds", "Between two steps that gave a reply tokens.")
        self._whole = histogram("e2e_request_latency_seconds", "From submission to the last token.")
        self._queued = histogram("request_queue_time_seconds", "From submission to the start of prefill.")
        self._prefill = histogram("request_prefill_time_seconds", "From the start of prefill to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._inference = histogram("request_inference_time_seconds", "From the start of prefill to the last token.")
        self._per_token = histogram("request_time_per_output_token_seconds", "A reply's mean time between tokens.")
        self._prompt_length = histogram("request_prompt_tokens", "A finished reply's prompt.", _TOKENS)
        self._reply_length = histogram("request_generation_tokens", "A finished reply.", _TOKENS)
        self._longest = histogram("request_max_num_generation_tokens", "The longest of a prompt's n replies.", _TOKENS)
        self._rounds = counter("spec_decode_num_drafts", "Rounds that verified drafts, summed over requests.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Drafted tokens.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafted tokens that were accepted.")
        positions = range(runner.spec.drafter.depth if runner.spec.drafter else 0)
        self._accepted_at = counters(
            "spec_decode_num_accepted_tokens_per_pos", "Accepted tokens by place in the draft.", "position", positions
        )
        self._counted: dict[Counter, int] = {}
        self._scraping = threading.Lock()

    def record(self, step: Step) -> None:
        if step.prompt_tokens:
            self._prompt_tokens.inc(step.prompt_tokens)
            self._looked_up.inc(step.prompt_tokens if self._runner.spec.prefix_caching else 0)
            self._found.inc(step.cached_tokens)
        self._new_tokens.inc(len(step.deltas))
        (self._first_token if step.prompt_tokens else self._between).observe(step.seconds_since_previous)
        if step.drafted:
            self._rounds.inc()
            self._drafted.inc(step.drafted)
            self._accepted.inc(step.accepted)
            for position in range(step.accepted):
                self._accepted_at(position).inc()
        if step.totals:
            self._finished("length" if step.finish_reason == "length" else "stop").inc()
            self._whole.observe(step.seconds_since_submission)
            self._record_totals(step.totals)

    def _record_totals(self, totals: Totals) -> None:
        self._queued.observe(totals.queue_seconds)
        self._prefill.observe(totals.prefill_seconds)
        self._decode.observe(totals.decode_seconds)
        self._inference.observe(totals.prefill_seconds + totals.decode_seconds)
        if totals.new_tokens > 1:
            self._per_token.observe(totals.decode_seconds / (totals.new_tokens - 1))
        self._prompt_length.observe(totals.prompt_tokens)
        self._reply_length.observe(totals.new_tokens)
        if totals.longest_of_job:
            self._longest.observe(totals.longest_of_job)

    def render(self) -> bytes:
        with self._scraping:
            stats = self._runner.stats()
            self._running.set(stats.running)
            self._waiting.set(stats.waiting)
            self._cache_usage.set(stats.cache_usage)
            for level, state in self._sleep_states.items():
                state.set(level == self._runner.sleeper.level)
            self._disk_used.set(stats.disk.used_bytes)
            totals = {
                self._preemptions: stats.preemptions,
                self._disk_found: stats.disk.loaded_tokens,
                self._disk_written: stats.disk.written_bytes,
            }
            for counter, total in totals.items():
                counter.inc(total - self._counted.get(counter, 0))
            self._counted = totals
            return generate_latest(self._registry)
