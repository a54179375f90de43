"""The response format that OpenAI's chat and completions APIs share, with vLLM's extra fields."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from ampflash.api.errors import Refusal
from ampflash.api.exchange import Exchange, event
from ampflash.errors import RequestError
from ampflash.generation.job import Job
from ampflash.generation.logprobs import PromptLogprobs
from ampflash.generation.outputs import Delta, Logprob, with_tokens
from ampflash.generation.params import MAX_LOGPROBS
from ampflash.generation.steps import Progress
from ampflash.schema import Json, Schema


class _StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SharedFields(Schema):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    return_drafted: bool = False
    return_progress: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    def prompt_alternatives(self, for_echo: int | None) -> int | None:
        """How many top logprobs to report for each prompt token, by vLLM's rules. None means no prompt logprobs.

        `for_echo` is the number to use if `echo` is set and `prompt_logprobs` is not.
        """
        if self.stream and self.prompt_logprobs:
            raise RequestError("`prompt_logprobs` are not available with `stream`.", "prompt_logprobs")
        implied = for_echo if self.echo else None
        if self.prompt_logprobs is None or (self.stream and implied is None):
            return implied
        return self.prompt_logprobs


class OpenAIExchange(Exchange):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, jobs: Sequence[Job], model: str, fields: SharedFields) -> None:
        if fields.stream and fields.return_progress:
            jobs = [replace(job, reports_progress=True) for job in jobs]
        super().__init__(jobs, model=model, streamed=fields.stream)
        self._fields = fields
        self._id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        self._created = int(time.time())
        self._alternatives = jobs[0].sampling.logprobs
        self._unfinished = self.replies

    @abstractmethod
    def _choice(self, deltas: Sequence[Delta]) -> Json:
        """Formats generated tokens as the API-specific fields of one entry in `choices`."""

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta]) -> Json: ...

    def opening_events(self) -> str:
        return ""

    def delta_events(self, delta: Delta) -> str:
        self._unfinished -= delta.finish_reason is not None
        choices = [self.choice_without_logprobs([delta]) | {"logprobs": self.logprob_lists([delta]) or None}]
        return self._chunk(choices) if self._unfinished else self._chunk(choices, timings=self._timings())

    def progress_events(self, progress: Progress) -> str:
        """A chunk without choices, with `prompt_progress` in the format of llama.cpp's server."""
        counts = {"total": progress.prompt_tokens, "cache": progress.cached_tokens, "processed": progress.read_tokens}
        numbers = counts | {"time_ms": round(1000 * progress.seconds)}
        return event(self._envelope(self.chunk_object, []) | {"prompt_progress": numbers})

    def keep_alive_events(self) -> str:
        return ": keep-alive\n\n"

    def closing_events(self) -> str:
        usage = self._chunk([], timings=self._timings()) if self._fields.stream_options.include_usage else ""
        return usage + "data: [DONE]\n\n"

    def failure_events(self, refusal: Refusal) -> str:
        return event(refusal.openai_body()) + "data: [DONE]\n\n"

    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json:
        choices = [self.choice_without_logprobs(reply) for reply in replies]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage(), "timings": self._timings()}

    def logprob_lists(self, deltas: Sequence[Delta]) -> Json:
        """Formats these tokens' logprobs as a choice's `logprobs` object. Empty if the request wants none."""
        return {} if self._alternatives is None else self._logprobs(deltas)

    def echoed_logprob_lists(self, part: PromptLogprobs) -> Json:
        """Formats prompt tokens' logprobs as a choice's `logprobs` object. Empty unless the prompt is echoed."""
        return {}

    def listed_prompt_rows(self, part: PromptLogprobs) -> list[dict[int, Logprob] | None]:
        """The items that `part` adds to the response's `prompt_logprobs` list, one for each of its prompt tokens."""
        most = self._fields.prompt_logprobs
        return part.rows if most is None else part.with_alternatives(most)

    def choice_without_logprobs(self, deltas: Sequence[Delta]) -> Json:
        last = deltas[-1]
        choice = {
            "index": last.index,
            **self._choice(deltas),
            "logprobs": None,
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
        }
        if self._fields.return_token_ids:
            choice["token_ids"] = [delta.token_id for delta in with_tokens(deltas)]
        if self._fields.return_drafted:
            choice["drafted"] = [delta.drafted for delta in with_tokens(deltas)]
        return choice

    def _chunk(self, choices: list[Json], **extra: object) -> str:
        options = self._fields.stream_options
        if options.include_usage:
            extra["usage"] = self._usage() if options.continuous_usage_stats or not choices else None
        return event(self._envelope(self.chunk_object, choices) | extra)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self.model, "choices": choices}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _timings(self) -> Json:
        """The `timings` object, in the format of llama.cpp's server. `prompt_ms` includes time in the queue."""
        usage = self.usage
        read, decoding = usage.prompt_tokens - usage.cached_tokens, usage.last_token_seconds - usage.first_token_seconds
        decoded = max(usage.completion_tokens - self.replies, 0)  # each reply's first token comes from prefill
        return {
            "cache_n": usage.cached_tokens,
            "prompt_n": read,
            "prompt_ms": 1000 * usage.first_token_seconds,
            "prompt_per_second": read / usage.first_token_seconds,
            "predicted_n": usage.completion_tokens,
            "predicted_ms": 1000 * decoding,
            "predicted_per_second": decoded / decoding if decoding else 0.0,
            "draft_n": usage.drafted,
            "draft_n_accepted": usage.accepted,
        }

    def _token_name(self, token: int, text: str) -> str:
        return f"token_id:{token}" if self._fields.return_tokens_as_token_ids else text
