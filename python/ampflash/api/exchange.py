"""The interface that each HTTP API (chat, completions, Responses, Anthropic) implements for one request."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ampflash.api.errors import Refusal
from ampflash.generation.job import Job
from ampflash.generation.logprobs import PromptLogprobs
from ampflash.generation.outputs import Delta
from ampflash.generation.steps import Progress, Step
from ampflash.schema import Json

# This encoder escapes all non-ASCII characters. Some clients take U+2028 and U+0085 for line breaks, and would split an
# event's JSON at them.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    first_token_seconds: float = 0.0  # from the request's submission to its first token
    last_token_seconds: float = 0.0


class Exchange(ABC):
    """One API request and its response. Each subclass formats generated tokens for one API, streamed or whole."""

    def __init__(self, jobs: Sequence[Job], *, model: str, streamed: bool) -> None:
        self.jobs = jobs
        self.model = model
        self.streamed = streamed
        self.usage = Usage(sum(len(job.prompt) for job in jobs))
        *first_replies, self.replies = accumulate((job.sampling.n for job in jobs), initial=0)
        self._first_replies = set(first_replies)

    def record(self, step: Step) -> None:
        usage = self.usage
        if step.index in self._first_replies:  # count cached tokens once per prompt, not once per reply
            usage.cached_tokens += step.cached_tokens
        usage.drafted += step.drafted
        usage.accepted += step.accepted
        usage.first_token_seconds = usage.first_token_seconds or step.seconds_since_submission
        usage.last_token_seconds = max(usage.last_token_seconds, step.seconds_since_submission)

    def count(self, delta: Delta) -> Delta:
        self.usage.completion_tokens += delta.has_token
        self.usage.reasoning_tokens += delta.reasoning is not None
        return delta

    def hold_for_first_event(self, part: PromptLogprobs) -> None:  # noqa: B027
        """Keeps a streamed request's prompt logprobs for its first event. By default they are dropped."""

    def progress_events(self, progress: Progress) -> str:
        """The events that report a prefill's progress. Only an API whose jobs set `reports_progress` needs this."""
        raise NotImplementedError

    @abstractmethod
    def opening_events(self) -> str: ...

    @abstractmethod
    def delta_events(self, delta: Delta) -> str: ...

    @abstractmethod
    def keep_alive_events(self) -> str:
        """Events that keep an idle connection open. They may be sent before the opening events."""

    @abstractmethod
    def closing_events(self) -> str: ...

    @abstractmethod
    def failure_events(self, refusal: Refusal) -> str: ...

    @abstractmethod
    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json: ...


def event(data: Json, name: str | None = None) -> str:
    line = f"data: {_encode(data)}\n\n"
    return f"event: {name}\n{line}" if name else line
