"""The interface of a chat format: how it writes prompts, and how its replies mark reasoning and tool calls."""

import re
from collections.abc import Callable, Mapping, Sequence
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
    gap: str = ""  # ordinary text between the closing token and the answer, such as Qwen's "\n\n"
    switch: str | None = None  # a token that turns thinking on if the system message starts with it
    quotable: bool = False  # the model may also mention `opener` and `closer` in prose, as ordinary words


class ArgumentReader(Protocol):
    """Incrementally converts a tool call's arguments to JSON. Malformed or truncated ones never parse as JSON."""

    @property
    def is_broken(self) -> bool:
        """Whether the arguments are malformed, whatever follows."""

    def feed(self, text: str) -> None: ...

    def feed_quote_token(self) -> None: ...

    def quotes_marker(self, *, is_closer: bool) -> bool:
        """Whether a marker token at this point is text inside a value. If not, it ends the call.

        `is_closer` says whether the marker is the call's closing token.
        """

    def close(self) -> bool:
        """Completes the JSON if the arguments are whole and well-formed, and returns whether it did."""

    def take(self) -> str:
        """Returns the JSON text written since the last `take`."""


Functions = Mapping[str, Function]  # a request's functions, by name

# Builds the Lark grammar of a tool call. The grammar's rule `body` matches everything after the call's opening token,
# up to and including its closing token.
CallGrammar = Callable[[Sequence[Function], Tokenizer], str | None]


@dataclass(frozen=True)
class CallMarkup:
    opener: str
    closer: str
    head: re.Pattern[str]  # matches a call up to where its ArgumentReader begins; group 1 is the function's name
    arguments: Callable[[str, Functions], ArgumentReader]  # makes the reader for a call of the named function
    forced_grammar: CallGrammar  # for calls that `tool_choice` forces; enforces each function's schema
    free_grammar: CallGrammar  # for calls that the model chooses to make; returns None if they need no grammar
    # A fallback parser for a finished call that `head` did not match. It takes the text between the call's opening and
    # closing tokens, and returns (function name, text for the ArgumentReader), or None if it fails too.
    recover: Callable[[str], tuple[str, str] | None] | None = None
    separator: str = ""  # the text between two calls
    quote: str | None = None  # the special token, if any, that delimits strings in a call's arguments
    loop_is_one_turn: bool = False  # calls, their results and the final answer all lie in one turn of the model
    # Whether a tool result in the prompt names its function. If not, only the results' order ties them to the calls.
    names_results: bool = False
    # Only for a model that may also mention `opener` in prose. This pattern matches the text after `opener` for as long
    # as that text could still grow into a match of `head`. Once it fails, the text is prose.
    partial_head: re.Pattern[str] | None = None
    # A line that starts with this text may be a call whose `opener` the model left out.
    start_without_opener: str | None = None
    # Only for a format in which an argument's value can contain what looks like the call's end. This function takes the
    # text from an apparent end onwards, and returns whether it looks like more of the same call.
    continues_call: Callable[[str], bool] | None = None

    @property
    def quotable(self) -> bool:
        return self.partial_head is not None


@dataclass(frozen=True)
class Markup:
    reasoning: ReasoningMarkup | None = None
    calls: CallMarkup | None = None

    @property
    def quotable(self) -> bool:
        return any(each.quotable for each in (self.reasoning, self.calls) if each)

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
    # Returns the format's own prompt writer, or None to run the model's Jinja template as it is. The last argument
    # holds the template variables.
    own_writer: Callable[[TemplateFile | None, DecoderSpec, Tokenizer, Json], PromptWriter | None] | None = None
