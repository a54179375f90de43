"""The front end's request type. Every HTTP API and `ampflash.LLM` translate their requests to a Job."""

from dataclasses import dataclass, field, replace
from typing import Literal

from ampflash.chat.markup import Functions, Markup
from ampflash.generation.params import Sampling
from ampflash.specs.vision import Image

# Where the prompt ends relative to the model's reasoning block: before it, inside it, or after it.
ReasoningState = Literal["ahead", "open", "closed"]


@dataclass(frozen=True)
class Constraint:
    lark: str  # the grammar, in Lark syntax, of the answer: the part of the reply after any reasoning
    field: str  # the request field that the error message names if the grammar does not compile
    each_call: bool = False  # if true, `lark` constrains only the text inside each tool call, not the whole answer


@dataclass(frozen=True, kw_only=True)
class Job:
    prompt: tuple[int, ...]
    images: tuple[Image, ...] = ()
    sampling: Sampling
    markup: Markup = field(default_factory=Markup)  # how reasoning and tool calls are marked in the reply
    reasoning_state: ReasoningState = "ahead"
    include_reasoning: bool = True
    functions: Functions = field(default_factory=dict)  # their schemas guide the parsing of a call's arguments
    one_call_only: bool = False
    constraint: Constraint | None = None
    resume_points: tuple[int, ...] = ()
    scores_each_reply: bool = False  # report the prompt's logprobs with all `n` replies, not just the first
    reports_progress: bool = False  # report the prefill's progress after each chunk but the last

    def capped(self, max_tokens: int | None) -> "Job":
        """Returns a copy with `max_tokens` set, without checking that so many tokens fit in the context."""
        return replace(self, sampling=self.sampling.model_copy(update={"max_tokens": max_tokens}))
