"""The constraints on a reply's tokens, as passed to C++. src/bindings/grammar.cpp reads these fields by name."""

from __future__ import annotations

from dataclasses import dataclass

from ampflash import _native


@dataclass(frozen=True, kw_only=True)
class ReasoningRule:
    opener: int
    closer: int
    gap: int | None  # a token, such as a blank line, that may come between `closer` and the answer
    exits: tuple[int, ...]  # tokens that end the reasoning without `closer`; forbidden if the answer has a grammar
    already_open: bool
    budget: int | None  # the most reasoning tokens; after that, the token `closer` is forced


@dataclass(frozen=True)
class CallRule:
    """Constrains each tool call by a grammar, and leaves the text around calls free."""

    opener: int
    closers: tuple[int, ...]  # may include `opener`, which then also opens the next call
    body: _native.Matcher  # the grammar of a call, from after `opener` up to and including a closer


@dataclass(frozen=True)
class GrammarSpec:
    answer: _native.Matcher | None
    reasoning: ReasoningRule | None
    calls: CallRule | None = None  # must be None if `answer` is set
