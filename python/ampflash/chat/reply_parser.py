"""Incrementally splits a reply into reasoning, content and tool calls."""

import secrets
from dataclasses import dataclass, field

from ampflash.chat.markup import ArgumentReader, CallMarkup, Functions, Markup

LONGEST_HEAD = 256  # give up looking for a tool call's name after this many text fragments


@dataclass(frozen=True)
class ToolCall:
    """A tool call, or in a stream a fragment of one. Join the `arguments` of the fragments with the same `index`."""

    index: int
    id: str
    name: str
    arguments: str  # JSON text


@dataclass
class Parsed:
    content: str = ""
    reasoning: str | None = None  # None if the parsed text lay wholly outside the reasoning
    calls: list[ToolCall] = field(default_factory=list)
    # The id of a call that turned out to be malformed, so that its earlier fragments are void. The call's raw text is
    # then in `content`.
    withdrawn_call: str | None = None


@dataclass
class _OpenCall:
    body: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")
    name: str = ""
    arguments: ArgumentReader | None = None
    announced: bool = False  # a fragment of this call has already been output


class ReplyParser:
    """Splits a streamed reply into reasoning, content and tool calls.

    Special tokens go to `feed_marker` and text to `feed`, so text that merely spells a special token stays text.
    """

    def __init__(self, markup: Markup, functions: Functions, *, in_reasoning: bool = False) -> None:
        self._markup = markup
        self._functions = functions
        self._parsed = Parsed()
        self.in_reasoning = in_reasoning
        self._label = ""  # text to strip from the start of the reasoning, such as "thought\n"
        # Reasoning text not yet returned, because it may be the start of `_label`, or line breaks that end the
        # reasoning. Both of those are dropped.
        self._held = ""
        self._after_marker = in_reasoning
        self._call: _OpenCall | None = None
        self._next_index = 0
        self.finished_calls = 0

    @property
    def in_call(self) -> bool:
        return self._call is not None

    def ends_arguments(self, *, is_closer: bool) -> bool:
        """Whether a call's arguments have begun, and a marker at this point would end them."""
        return bool(self._call and self._call.arguments and not self._call.arguments.quotes_marker(is_closer=is_closer))

    def give_up_call(self) -> None:
        """Turns the open call into text."""
        assert self._call and self._markup.calls
        self._return_as_text(self._call, self._markup.calls, closer="")
        self._next_index += self._call.announced
        self._call = None

    def feed(self, text: str) -> None:
        if self._call and self._markup.calls:
            self._feed_call(self._call, self._markup.calls, text)
        elif self.in_reasoning:
            self._feed_reasoning(text)
        else:
            self._parsed.content += self._without_leading_breaks(text)

    def feed_marker(self, marker: str) -> None:
        reasoning, calls, call = self._markup.reasoning, self._markup.calls, self._call
        if calls and marker == calls.quote:
            if call and call.arguments:
                call.body.append('"')
                call.arguments.feed_quote_token()
            else:
                self.feed('"')
        elif calls and call and call.arguments and call.arguments.quotes_marker(is_closer=marker == calls.closer):
            self.feed(marker)
        else:
            self._after_marker = True
            self._end_span(complete=True, closer=marker if calls and marker == calls.closer else "")
            if calls and marker == calls.opener:
                self._call = _OpenCall()
            elif reasoning and marker == reasoning.opener:
                self.in_reasoning, self._label = True, reasoning.label
                self._add_reasoning("")

    def finish(self, *, complete: bool) -> None:
        """Ends the reply. A truncated tool call is left as invalid JSON, so that no client runs it."""
        self._end_span(complete)

    def take(self) -> Parsed:
        if self._call is not None:
            self._emit_arguments(self._call)
        parsed, self._parsed = self._parsed, Parsed()
        return parsed

    def _without_leading_breaks(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text

    def _feed_reasoning(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if self._label.startswith(text) and self._label != text:
            self._held, text = text, ""
        else:
            text, self._label = self._without_leading_breaks(text.removeprefix(self._label)), ""
            self._held = text[len(text.rstrip("\n")) :]
        self._add_reasoning(text.rstrip("\n"))

    def _add_reasoning(self, text: str) -> None:
        self._parsed.reasoning = (self._parsed.reasoning or "") + text

    def _feed_call(self, call: _OpenCall, markup: CallMarkup, text: str) -> None:
        call.body.append(text)
        is_prose = False
        if call.arguments is not None:
            call.arguments.feed(text)
        elif len(call.body) <= LONGEST_HEAD:
            body = "".join(call.body)
            if head := markup.head.match(body):
                self._begin_arguments(call, markup, head[1], body[head.end() :])
            else:
                is_prose = markup.partial_head is not None and not markup.partial_head.match(body)
        # The opening token may have been only mentioned in prose, and then no closing token will come. So end the call
        # as soon as it cannot be valid, which releases its text.
        if is_prose or (markup.quotable and call.arguments and call.arguments.is_broken):
            self._end_span(complete=True)

    def _emit_arguments(self, call: _OpenCall) -> None:
        if call.arguments is not None and (arguments := call.arguments.take()):
            self._parsed.calls.append(ToolCall(self._next_index, call.id, call.name, arguments))
            call.announced = True

    def _end_span(self, complete: bool, closer: str = "") -> None:
        if self.in_reasoning:
            self._add_reasoning("")
            self.in_reasoning, self._label, self._held = False, "", ""
        call, self._call = self._call, None
        if call is not None and self._markup.calls is not None:
            self._end_call(call, self._markup.calls, complete, closer)
            self._next_index += call.announced

    def _end_call(self, call: _OpenCall, markup: CallMarkup, complete: bool, closer: str) -> None:
        if call.arguments is None and complete and markup.recover and (found := markup.recover("".join(call.body))):
            self._begin_arguments(call, markup, *found)
        if call.arguments and (not complete or call.arguments.close()):
            self._emit_arguments(call)
            self.finished_calls += complete
        # A complete call that gets here is malformed, and becomes plain text. An incomplete one was cut off before its
        # arguments: it becomes text if it is too long to be just a function's name, and is otherwise dropped.
        elif complete or len(call.body) > LONGEST_HEAD:
            self._return_as_text(call, markup, closer)

    def _return_as_text(self, call: _OpenCall, markup: CallMarkup, closer: str) -> None:
        body = "".join(call.body)
        self._parsed.content += markup.opener + body + closer if markup.quotable else body
        self._parsed.withdrawn_call = call.id if call.announced else self._parsed.withdrawn_call
        self._after_marker &= not markup.quotable

    def _begin_arguments(self, call: _OpenCall, markup: CallMarkup, name: str, text: str) -> None:
        call.name, call.arguments = name, markup.arguments(name, self._functions)
        call.arguments.feed(text)
