"""Runs jobs on the engine and delivers their deltas. The HTTP server and `ampflash.LLM` both stand on it."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ampflash.chat.markup import choose_markup
from ampflash.engine.options import EngineOptions
from ampflash.engine.resolve import resolve
from ampflash.engine.runner import Runner
from ampflash.engine.specs import Request
from ampflash.errors import Error, RequestError
from ampflash.generation.grammars import Grammars
from ampflash.generation.job import Job
from ampflash.generation.outputs import Delta, FinishReason
from ampflash.generation.prompts import Prompts
from ampflash.generation.reply import Reply
from ampflash.images.placement import ImagePlacer

if TYPE_CHECKING:
    from ampflash._native import Event

_STRONGEST_BIAS = 100.0


@dataclass(kw_only=True, slots=True)
class Step:
    """What one engine step did for one reply."""

    deltas: list[Delta]  # at least one
    prompt_tokens: int  # like the next, 0 after the reply's first step
    cached_tokens: int
    drafted: int
    accepted: int
    seconds_since_previous: float  # or since the submission
    seconds_since_submission: float

    @property
    def index(self) -> int:
        return self.deltas[0].index

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.deltas[-1].finish_reason


# Receives each step, or the error that ends the generation. It must not block.
Deliver = Callable[[Step | Error], None]


class Generator:
    def __init__(self, options: EngineOptions) -> None:
        resolved = resolve(options, need_tokenizer=True)
        assert resolved.tokenizer is not None
        markup = choose_markup(resolved.tokenizer, options.reasoning_parser, options.tool_call_parser)
        self.runner = Runner(resolved.spec)
        self.prompts = Prompts(
            resolved.tokenizer,
            resolved.template,
            markup,
            self.runner.plan.max_model_len,
            resolved.spec.target.vocab_size,
            ImagePlacer(resolved.spec.vision, options.allowed_media_domains),
        )
        self.observers: list[Callable[[Step], None]] = []
        self._defaults = resolved.defaults
        self._stop_tokens = resolved.stop_tokens
        self._grammars = Grammars(self.prompts, resolved.stop_tokens)
        self._seeds = random.Random(options.seed)

    def start(self, jobs: Sequence[Job], deliver: Deliver) -> Callable[[], None]:
        """Starts every reply of every job, numbered in that order, or none. Returns what cancels the unfinished."""
        requests = [self._request(job) for job in jobs]
        ids: list[int] = []

        def cancel() -> None:
            for request_id in ids:
                self.runner.cancel(request_id)

        try:
            for job, request in zip(jobs, requests, strict=True):
                for choice in range(job.sampling.n):
                    reply = Reply(job, len(ids), self.prompts.tokenizer)
                    listener = _ReplyListener(reply, len(job.prompt), deliver, self.observers)
                    ids.append(self.runner.submit(replace(request, seed=(request.seed + choice) % 2**64), listener))
        except BaseException:
            cancel()
            raise
        return cancel

    def _request(self, job: Job) -> Request:
        sampling, defaults = job.sampling, self._defaults
        self.prompts.check_token_ids(sampling.stop_token_ids, "stop_token_ids")
        allowed = set(sampling.allowed_token_ids or ())
        self.prompts.check_token_ids(sorted(allowed), "allowed_token_ids")
        self.prompts.check_token_ids(list(sampling.logit_bias), "logit_bias")
        endless = sampling.ignore_eos and not job.constraint  # nothing but a stop may follow a complete structure
        stop_tokens = {*sampling.stop_token_ids, *(() if endless else self._stop_tokens)}
        room = self.prompts.context - len(job.prompt)
        max_tokens = min(room, sampling.max_tokens or room, defaults.max_new_tokens or room)
        if sampling.min_tokens > max_tokens:
            raise RequestError(
                f"`min_tokens` is {sampling.min_tokens}, but the reply is limited to {max_tokens} tokens.", "min_tokens"
            )
        if sampling.min_tokens and allowed and allowed <= stop_tokens:
            raise RequestError("`min_tokens` cannot be reached: every allowed token is a stop token.", "min_tokens")
        top_k = defaults.top_k if sampling.top_k is None else sampling.top_k
        return Request(
            id=0,
            prompt=job.prompt,
            images=job.images,
            max_tokens=max_tokens,
            min_tokens=sampling.min_tokens,
            stop_tokens=tuple(sorted(stop_tokens)),
            allowed_tokens=tuple(sorted(allowed)) or None,
            temperature=defaults.temperature if sampling.temperature is None else sampling.temperature,
            top_k=top_k if 0 < top_k < self.prompts.vocab_size else 0,
            top_p=defaults.top_p if sampling.top_p is None else sampling.top_p,
            min_p=defaults.min_p if sampling.min_p is None else sampling.min_p,
            seed=self._seeds.getrandbits(64) if sampling.seed is None or sampling.seed == -1 else sampling.seed,
            top_logprobs=sampling.logprobs or 0,
            logit_bias=tuple(
                (token, min(max(bias, -_STRONGEST_BIAS), _STRONGEST_BIAS))
                for token, bias in sampling.logit_bias.items()
            ),
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty or defaults.repetition_penalty,
            grammar=self._grammars.of(job, max_tokens),
            max_drafts=Request.max_drafts
            if sampling.max_drafts is None
            else min(sampling.max_drafts, Request.max_drafts),
            cache_salt=sampling.cache_salt,
            resume_points=job.resume_points,
        )


class _ReplyListener:
    def __init__(
        self, reply: Reply, prompt_tokens: int, deliver: Deliver, observers: Sequence[Callable[[Step], None]]
    ) -> None:
        self._reply = reply
        self._unreported_prompt_tokens = prompt_tokens
        self._deliver = deliver
        self._observers = observers
        self._submitted = self._previous = time.monotonic()

    def on_event(self, event: Event) -> bool:
        finish = event.finish
        if finish == "error":
            self._deliver(RequestError(f"The reply's constraints cannot be met: {event.error}"))
            return False
        deltas: list[Delta] = []
        tokens, accepted = event.tokens, event.accepted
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
        for observe in self._observers:  # first, so that a client that has its answer finds it counted
            observe(step)
        self._deliver(step)
        return step.finish_reason is None

    def on_failure(self, error: Error) -> None:
        self._deliver(error)
