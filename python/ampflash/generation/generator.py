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
from ampflash.startup.prepare import prepare

if TYPE_CHECKING:
    from ampflash._native import Event

logger = logging.getLogger(__name__)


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

    @property
    def index(self) -> int:
        return self.deltas[0].index

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.deltas[-1].finish_reason


# A callback that receives each result, or the error that ends the generation. It must not block.
Deliver = Callable[[Step | PromptLogprobs | Error], None]


class Generator:
    def __init__(self, options: EngineOptions) -> None:
        prepared = prepare(options, need_tokenizer=True)
        tokenizer, markup, vocab_size = prepared.tokenizer, prepared.markup, prepared.spec.target.vocab_size
        assert tokenizer is not None
        grammars = Grammars(tokenizer, markup, vocab_size, prepared.stop_tokens)
        with ThreadPoolExecutor(1) as meanwhile:
            if markup.calls:
                meanwhile.submit(grammars.prepare)  # result unused: if this fails, the first grammar retries it
            self.runner = Runner(prepared.spec)
        images = ImagePlacer(prepared.spec.vision, options.allowed_media_domains)
        self.prompts = Prompts(tokenizer, prepared.writer, markup, self.runner.plan.max_model_len, vocab_size, images)
        self.max_output_tokens = prepared.defaults.max_new_tokens
        self.observers: list[Callable[[Step], None]] = []
        self._requests = Requests(self.prompts, grammars, prepared.defaults, prepared.stop_tokens, options.seed)

    def start(self, jobs: Sequence[Job], deliver: Deliver) -> Callable[[], None]:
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
                for choice in range(job.sampling.n):
                    own = replace(request, seed=(request.seed + choice) % 2**64)
                    if choice and not job.scores_each_reply:
                        own = replace(own, prompt_logprobs=None)
                    scores = own.prompt_logprobs is not None
                    listener = _ReplyListener(job, len(ids), self.prompts.tokenizer, deliver, self.observers, scores)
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
        observers: Sequence[Callable[[Step], None]],
        scores_prompt: bool,
    ) -> None:
        self._reply = Reply(job, index, tokenizer)
        self._index = index
        self._tokenizer = tokenizer
        self._unreported_prompt_tokens = len(job.prompt)
        self._scores_prompt = scores_prompt
        self._scored = 0
        self._deliver = deliver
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
        )
        self._unreported_prompt_tokens, self._previous = 0, now
        # Observers run before delivery, so that the metrics already count whatever a client has received.
        for observe in self._observers:
            observe(step)
        self._deliver(step)
        return step.finish_reason is None

    def on_failure(self, error: Error) -> None:
        self._deliver(error)

    def _deliver_prompt_logprobs(self, event: Event) -> None:
        rows: list[dict[int, Logprob] | None] = [] if self._scored else [None]
        rows += (prompt_row(self._tokenizer, token) for token in event.prompt_logprobs)
        if rows:
            self._deliver(PromptLogprobs(index=self._index, first=self._scored, rows=rows))
            self._scored += len(rows)
