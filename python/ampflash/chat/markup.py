"""The interface of a chat format: how it writes prompts, and how its replies mark reasoning and tool calls."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ampflash.chat.conversation import Conversation, Function
from ampflash.chat.segments import Segments
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.source import TemplateFile
from ampflash.schema import Json
from ampflash.specs import DecoderSpec


class PromptWriter(Protocol):
    def write(self, conversation: Conversation) -> Segments:
        """Renders the conversation as a prompt. Raises RequestError."""


@dataclass(frozen=True)
class ReasoningMarkup:
    opener: str
    closer: str
    label: str = ""  # ordinary text after the opening token, such as Gemma's "thought\n"
    gap: str = ""  # ordinary text after the closing token
    switch: str | None = None  # a token that turns thinking on if the system message starts with it


# Builds the Lark grammar of a tool call. The grammar's rule `body` matches everything after the call's opening token,
# up to and including its closing token.
CallGrammar = Callable[[Sequence[Function], Tokenizer], str | None]


@dataclass(frozen=True)
class CallMarkup:
    opener: str
    closer: str
    # Matches a call up to its arguments' opening brace. Group 1 is the function's name.
    head: re.Pattern[str]
    tail: re.Pattern[str]  # the text allowed between the arguments' closing brace and the closing token
    # A fallback parser for a finished call that `head` did not match. It takes the text between the call's opening and
    # closing tokens, and returns (function name, text after the arguments' opening brace), or None if it fails too.
    recover: Callable[[str], tuple[str, str] | None]
    forced_grammar: CallGrammar  # for calls that `tool_choice` forces; enforces each function's schema
    free_grammar: CallGrammar  # for calls that the model chooses to make; returns None if they need no grammar
    separator: str = ""  # the text between two calls
    quote: str | None = None
    loop_is_one_turn: bool = False  # calls, their results and the final answer all lie in one turn of the model


@dataclass(frozen=True)
class Markup:
    reasoning: ReasoningMarkup | None = None
    calls: CallMarkup | None = None

    @property
    def markers(self) -> list[str]:
        pairs = [marker for each in (self.reasoning, self.calls) if each for marker in (each.opener, each.closer)]
        return pairs + ([self.calls.quote] if self.calls and self.calls.quote else [])


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """How one family of models writes prompts, reasoning and tool calls."""

    template_signature: re.Pattern[str]  # a chat template that contains this pattern uses the format
    # Model families that use this format if their template matches no format's signature.
    families: tuple[str, ...] = ()
    markup: Markup
    # Returns a built-in prompt builder to use instead of the model's Jinja template, or None to use the template. The
    # last argument holds the template variables.
    own_writer: Callable[[TemplateFile | None, DecoderSpec, Tokenizer, Json], PromptWriter | None] | None = None
