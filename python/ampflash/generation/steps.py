"""What a running reply reports after each engine step: its new tokens, its times, or its prefill's progress."""

from collections.abc import Callable
from dataclasses import dataclass

from ampflash.errors import Error
from ampflash.generation.logprobs import PromptLogprobs
from ampflash.generation.outputs import Delta, FinishReason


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
