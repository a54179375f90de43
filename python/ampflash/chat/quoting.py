"""Decides whether a marker in a reply, such as `<tool_call>` or `<think>`, is real markup or only mentioned.

Qwen's tokenizer turns such text into the marker's token wherever it appears, so the model also writes those tokens in
prose. And a tool call inside its reasoning may be a real call, or only a plan for one.
"""

import re
from dataclasses import dataclass, field

from ampflash.chat.markup import Functions, Markup
from ampflash.chat.reply_parser import LONGEST_HEAD, Parsed, ReplyParser
from ampflash.chat.segments import Marker

_LINE = re.compile(r".*\n|.+")


@dataclass
class _Doubt:
    """Possible tool calls, held back. They are real only if they are well-formed and the reply ends with them."""

    trial: ReplyParser  # parses `pieces` on trial, to see whether they are calls
    lacks_opener: bool
    pieces: list[str] = field(default_factory=list)  # texts and Markers
    names: set[str] = field(default_factory=set)  # the names of the functions that `pieces` call
    past_reasoning: bool = False  # `pieces` includes the token that closes the reasoning


class QuotingParser:
    """Wraps a ReplyParser. A marker (special token) that is only mentioned reaches that parser as plain text.

    A call is held back as a `_Doubt` if it is in the reasoning or in Markdown code, or lacks its opening token.
    """

    def __init__(self, markup: Markup, functions: Functions, *, in_reasoning: bool, one_call_only: bool) -> None:
        self._markup = markup
        self._functions = functions
        self._one_call_only = one_call_only
        self._parser = ReplyParser(markup, functions, in_reasoning=in_reasoning)
        self._doubt: _Doubt | None = None
        # The marker that may close the open call, and every piece after it. They are held back until it is known
        # whether the marker ends the call or is part of an argument's value.
        self._since_call_end: list[str] = []
        self._has_ended = False
        self._at_start = True  # the current reasoning or answer has only white space so far
        self._at_line_start = True
        self._in_code = False  # after an odd number of backticks

    @property
    def finished_calls(self) -> int:
        return self._parser.finished_calls

    @property
    def in_call(self) -> bool:
        return self._parser.in_call or (self._doubt is not None and self._doubt.trial.in_call)

    def feed(self, text: str) -> None:
        for line in _LINE.findall(text):
            self._read(line)

    def feed_marker(self, marker: str) -> None:
        self._read(Marker(marker))

    def finish(self, *, complete: bool) -> None:
        self._has_ended = True
        if self._since_call_end:
            self._settle_call_end()
        if doubt := self._doubt:
            doubt.trial.finish(complete=complete)
            if complete and _still_calls(doubt) and self._may_be_called(doubt):
                self._release_as_calls(doubt)
            else:
                self._release_as_text(doubt)
        self._parser.finish(complete=complete)

    def take(self) -> Parsed:
        return self._parser.take()

    def _read(self, piece: str) -> None:
        calls, parser = self._markup.calls, self._parser
        is_marker = isinstance(piece, Marker)
        if self._doubt:
            self._hold(self._doubt, piece)
        elif self._since_call_end:
            self._since_call_end.append(piece)
            if self._next_call_began():
                self._settle_call_end()
        elif calls and is_marker and piece in (calls.opener, calls.closer) and parser.in_call:
            if calls.continues_call and not self._has_ended and parser.ends_arguments(is_closer=piece == calls.closer):
                self._since_call_end = [piece]
            else:
                parser.feed_marker(piece)
        elif calls and is_marker and piece == calls.opener:
            self._at_start = False
            if parser.in_reasoning or self._in_code:
                self._begin_doubt(piece)
            else:
                parser.feed_marker(piece)
        elif is_marker and self._delimits_reasoning(piece):
            parser.feed_marker(piece)
            self._at_start, self._at_line_start, self._in_code = True, True, False
        elif not is_marker and self._may_lack_opener(piece):
            self._begin_doubt(piece)
        else:
            self._pass_on(piece)

    def _next_call_began(self) -> bool:
        calls = self._markup.calls
        assert calls
        if len(self._since_call_end) > LONGEST_HEAD:
            return False
        gap, opener, rest = "".join(self._since_call_end).removeprefix(calls.closer).partition(calls.opener)
        return bool(opener and not gap.strip() and calls.head.match(rest))

    def _settle_call_end(self) -> None:
        calls, pieces, self._since_call_end = self._markup.calls, self._since_call_end, []
        assert calls and calls.continues_call
        if calls.continues_call("".join(pieces)):
            self._parser.give_up_call()
            self._pass_on("".join(pieces))
            return
        self._parser.feed_marker(pieces[0])
        for piece in pieces[1:]:
            if not (self._one_call_only and self.finished_calls):
                self._read(piece)

    def _delimits_reasoning(self, marker: str) -> bool:
        reasoning = self._markup.reasoning
        if reasoning is None or self._parser.in_call or marker not in (reasoning.opener, reasoning.closer):
            return False
        return self._at_start or (marker == reasoning.closer and self._parser.in_reasoning)

    def _may_lack_opener(self, text: str) -> bool:
        start = self._markup.calls and self._markup.calls.start_without_opener
        in_prose = not (self._parser.in_call or self._parser.in_reasoning or self._in_code)
        return bool(start and in_prose and self._at_line_start and text.startswith(start))

    def _pass_on(self, text: str) -> None:
        self._parser.feed(text)
        self._at_start &= not text.strip()
        self._at_line_start = text.endswith("\n")
        self._in_code ^= not self._parser.in_call and text.count("`") % 2 == 1

    def _begin_doubt(self, piece: str) -> None:
        assert self._markup.calls
        lacks_opener = not isinstance(piece, Marker)
        self._doubt = _Doubt(ReplyParser(Markup(calls=self._markup.calls), self._functions), lacks_opener)
        if lacks_opener:
            self._doubt.trial.feed_marker(self._markup.calls.opener)
        self._hold(self._doubt, piece)

    def _hold(self, doubt: _Doubt, piece: str) -> None:
        if doubt.past_reasoning and piece.strip():
            self._release_as_text(doubt)
            self._read(piece)
            return
        doubt.pieces.append(piece)
        if self._ends_reasoning(piece):
            doubt.past_reasoning = True
            doubt.trial.finish(complete=True)
        else:
            self._feed_as_calls(doubt.trial, piece)
        if not _still_calls(doubt):
            doubt.pieces.pop()
            self._release_as_text(doubt)
            self._read(piece) if doubt.pieces else self._pass_on(piece)

    def _ends_reasoning(self, piece: str) -> bool:
        closer = self._markup.reasoning and self._markup.reasoning.closer
        return isinstance(piece, Marker) and piece == closer and self._parser.in_reasoning

    def _feed_as_calls(self, parser: ReplyParser, piece: str) -> None:
        calls = self._markup.calls
        if calls and isinstance(piece, Marker) and piece in (calls.opener, calls.closer):
            parser.feed_marker(piece)
        else:
            parser.feed(piece)

    def _may_be_called(self, doubt: _Doubt) -> bool:
        """Whether the held calls may count as real.

        The grammar that enforces a strict function's schema starts only at the opening token. So a call without that
        token counts only if its function is declared and not strict.
        """
        known = (name in self._functions and not self._functions[name].strict for name in doubt.names)
        return not doubt.lacks_opener or all(known)

    def _release_as_text(self, doubt: _Doubt) -> None:
        self._doubt = None
        for piece in doubt.pieces:
            self._read(piece) if self._ends_reasoning(piece) else self._pass_on(piece)

    def _release_as_calls(self, doubt: _Doubt) -> None:
        assert self._markup.calls
        pieces = [piece for piece in doubt.pieces if not self._ends_reasoning(piece)]
        for piece in [Marker(self._markup.calls.opener), *pieces] if doubt.lacks_opener else pieces:
            if not (self._one_call_only and self.finished_calls):
                self._feed_as_calls(self._parser, piece)


def _still_calls(doubt: _Doubt) -> bool:
    parsed = doubt.trial.take()
    doubt.names.update(call.name for call in parsed.calls)
    return not parsed.content.strip()
