"""The one request type: every HTTP dialect and `ampflash.LLM` translate to it."""

from dataclasses import dataclass, field, replace

from ampflash.chat.markup import Markup
from ampflash.generation.params import Sampling


@dataclass(frozen=True, kw_only=True)
class Job:
    prompt: tuple[int, ...]
    sampling: Sampling
    markup: Markup = field(default_factory=Markup)  # what is parsed out of the reply; the rest is text
    starts_in_reasoning: bool = False
    include_reasoning: bool = True
    one_call_only: bool = False

    def capped(self, max_tokens: int | None) -> "Job":
        """With a limit on the reply that, unlike `Sampling.max_tokens`, was not checked against the context.

        Agents ask for tens of thousands of tokens whatever the prompt; the end of the context cuts the reply short.
        """
        return replace(self, sampling=self.sampling.model_copy(update={"max_tokens": max_tokens}))
