"""Runs requests (Jobs) on the engine and streams their output. The HTTP server and `ampflash.LLM` both use it."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ampflash.chat.tokenizer import Tokenizer
from ampflash.engine.runner import Runner
from ampflash.engine.sleep import IdleSleep
from ampflash.errors import Error, RequestError
from ampflash.generation.grammars import Grammars
from ampflash.generation.job import Job
from ampflash.generation.logprobs import PromptLogprobs, prompt_row
from ampflash.generation.outputs import Delta, FinishReason, Logprob
from ampflash.generation.prompts import Prompts
from ampflash.generation.reply import Reply
from ampflash.generation.requests import Requests
from ampflash.images.placement import ImagePlacer
from ampflash.key_scope import scoped_salt
from ampflash.options import EngineOptions
from ampflash.startup.disk_cache import with_disk_cache
from ampflash.startup.prepare import PreparedModel, prepare

if TYPE_CHECKING:
    from ampflash._native import Event

logger = logging.getLogger(__name__)


@dataclass(kw_only=True, slots=True)
class Totals:
    """A whole reply's lengths and times."""

    prompt_tokens: int
    new_tokens: int = 0
    # The largest `new_tokens` among the job's `n` replies. It is 0 except in the last reply to finish.
    longest_of_job: int = 0
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class Progress:
    """How far a prompt's prefill has come. It is delivered only for a job with `reports_progress`."""

    prompt_tokens: int
    cached_tokens: int
    read_tokens: int  # including the cached ones
    seconds: float  # since the start of prefill


@dataclass(kw_only=True, slots=True)
class Step:
    """What one engine step did for one reply."""

    deltas: list[Delta]  # at least one
    prompt_tokens: int  # `prompt_tokens` and `cached_tokens` are reported in a reply's first step, and 0 later
    cached_tokens: int
    drafted: int
    accepted: int
    seconds_since_previous: float  # since the reply's previous step; in its first step, since submission
    seconds_since_submission: float
    totals: Totals | None  # None except in a reply's last step

    @property
    def index(self) -> int:
        return self.deltas[0].index

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.deltas[-1].finish_reason


# A callback that receives each result, or the error that ends the generation. It must not block.
Deliver = Callable[[Step | PromptLogprobs | Error], None]
DeliverProgress = Callable[[Progress], None]


class Generator:
    def __init__(self, options: EngineOptions, prepared: PreparedModel | None = None) -> None:
        prepared = prepared or prepare(options, need_tokenizer=True)
        tokenizer, markup, vocab_size = prepared.tokenizer, prepared.markup, prepared.spec.target.vocab_size
        assert tokenizer is not None
        grammars = Grammars(tokenizer, markup, vocab_size, prepared.stop_tokens)
        idle = (
            IdleSleep(options.sleep_idle_seconds, options.sleep_idle_level) if options.sleep_idle_seconds > 0 else None
        )
        with ThreadPoolExecutor(1) as meanwhile:
            if markup.calls:
                meanwhile.submit(grammars.prepare)  # result unused: if this fails, the first grammar retries it
            self.runner = Runner(with_disk_cache(prepared.spec, options), idle)
        images = ImagePlacer(prepared.spec.vision, options.allowed_media_domains)
        self.prompts = Prompts(tokenizer, prepared.writer, markup, self.runner.plan.max_model_len, vocab_size, images)
        self.max_output_tokens = prepared.defaults.max_new_tokens
        self.observers: list[Callable[[Step], None]] = []
        self._requests = Requests(self.prompts, grammars, prepared.defaults, prepared.stop_tokens, options.seed)

    def start(
        self, jobs: Sequence[Job], deliver: Deliver, deliver_progress: DeliverProgress = lambda _: None
    ) -> Callable[[], None]:
        """Starts the `n` replies of each job. If one cannot start, cancels the others and raises.

        The replies are indexed from 0 across all jobs, in order. Returns a function that cancels them all.
        """
        requests = [replace(each, cache_salt=scoped_salt(each.cache_salt)) for each in map(self._requests.of, jobs)]
        ids: list[int] = []

        def cancel() -> None:
            for request_id in ids:
                self.runner.cancel(request_id)

        try:
            for job, request in zip(jobs, requests, strict=True):
                lengths: list[int] = []
                for choice in range(job.sampling.n):
                    own = replace(request, seed=(request.seed + choice) % 2**64)
                    if choice and not job.scores_each_reply:
                        own = replace(own, prompt_logprobs=None)
                    scores = own.prompt_logprobs is not None
                    listener = _ReplyListener(
                        job,
                        len(ids),
                        self.prompts.tokenizer,
                        deliver,
                        deliver_progress,
                        self.observers,
                        scores,
                        lengths,
                    )
                    ids.append(self.runner.submit(own, listener))
        except BaseException:
            cancel()
            raise
        return cancel


class _ReplyListener:
    def __init__(
        self,
        job: Job,
        index: int,
        tokenizer: Tokenizer,
        deliver: Deliver,
        deliver_progress: DeliverProgress,
        observers: Sequence[Callable[[Step], None]],
        scores_prompt: bool,
        finished_lengths: list[int],
    ) -> None:
        """`finished_lengths` is shared by the job's replies, and each adds its length when it finishes."""
        self._job = job
        self._finished_lengths = finished_lengths
        self._totals = Totals(prompt_tokens=len(job.prompt))
        self._reply = Reply(job, index, tokenizer)
        self._index = index
        self._tokenizer = tokenizer
        self._unreported_prompt_tokens = len(job.prompt)
        self._scores_prompt = scores_prompt
        self._scored = 0
        self._deliver = deliver
        self._deliver_progress = deliver_progress
        self._observers = observers
        self._submitted = self._previous = time.monotonic()

    def on_event(self, event: Event) -> bool:
        finish = event.finish
        if finish == "error":
            if event.internal:
                logger.error("A reply failed: %s.", event.error)
                self._deliver(Error(f"The reply failed: {event.error}."))
            else:
                self._deliver(RequestError(f"The reply's constraints cannot be met: {event.error}"))
            return False
        if self._scores_prompt:
            self._deliver_prompt_logprobs(event)
        deltas: list[Delta] = []
        tokens, accepted = event.tokens, event.accepted
        if not tokens:  # the event of a prefill chunk, before the reply's first token
            if self._job.reports_progress and self._unreported_prompt_tokens:
                self._deliver_progress(self._progress(event))
            return True
        for count, token in enumerate(tokens, 1):
            ending = finish if count == len(tokens) else None
            deltas.append(self._reply.add(token.id, token.logprob, token.top, ending, drafted=count <= accepted))
            if deltas[-1].finish_reason:
                break
        now = time.monotonic()
        step = Step(
            deltas=deltas,
            prompt_tokens=self._unreported_prompt_tokens,
            cached_tokens=min(event.cached_tokens, self._unreported_prompt_tokens),
            drafted=event.drafted,
            accepted=accepted,
            seconds_since_previous=now - self._previous,
            seconds_since_submission=now - self._submitted,
            totals=self._add_to_totals(event, deltas, now - self._previous),
        )
        self._unreported_prompt_tokens, self._previous = 0, now
        # Observers run before delivery, so that the metrics already count whatever a client has received.
        for observe in self._observers:
            observe(step)
        self._deliver(step)
        return step.finish_reason is None

    def on_failure(self, error: Error) -> None:
        self._deliver(error)

    def _add_to_totals(self, event: Event, deltas: Sequence[Delta], seconds: float) -> Totals | None:
        """Returns the totals once the reply is finished. `seconds` is the time since its previous step."""
        totals = self._totals
        if totals.new_tokens:
            totals.decode_seconds += seconds
        else:
            totals.queue_seconds, totals.prefill_seconds = seconds - event.prefill_seconds, event.prefill_seconds
        totals.new_tokens += len(deltas)
        if not deltas[-1].finish_reason:
            return None
        self._finished_lengths.append(totals.new_tokens)
        if len(self._finished_lengths) == self._job.sampling.n:
            totals.longest_of_job = max(self._finished_lengths)
        return totals

    def _progress(self, event: Event) -> Progress:
        return Progress(
            prompt_tokens=len(self._job.prompt),
            cached_tokens=event.cached_tokens,
            read_tokens=event.prefilled,
            seconds=event.prefill_seconds,
        )

    def _deliver_prompt_logprobs(self, event: Event) -> None:
        rows: list[dict[int, Logprob] | None] = [] if self._scored else [None]
        rows += (prompt_row(self._tokenizer, token) for token in event.prompt_logprobs)
        if rows:
            self._deliver(PromptLogprobs(index=self._index, first=self._scored, rows=rows))
            self._scored += len(rows)
