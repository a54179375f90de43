"""Turns the engine's events for one reply into Steps, and delivers them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import Error, RequestError
from ampflash.generation.job import Job
from ampflash.generation.logprobs import PromptLogprobs, prompt_row
from ampflash.generation.outputs import Delta, Logprob
from ampflash.generation.reply import Reply
from ampflash.generation.steps import Deliver, DeliverProgress, Progress, Step, Totals

if TYPE_CHECKING:
    from ampflash._native import Event

logger = logging.getLogger(__name__)


class ReplyListener:
    def __init__(
        self,
        job: Job,
        index: int,
        tokenizer: Tokenizer,
        *,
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
