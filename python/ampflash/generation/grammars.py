"""Compiles a request's output constraints into a grammar, which the C++ engine then applies without Python."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from ampflash import _native
from ampflash.chat.markup import Markup
from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import RequestError
from ampflash.generation.job import Constraint, Job
from ampflash.key_scope import API_KEY
from ampflash.specs.grammar import CallRule, GrammarSpec, ReasoningRule

MAX_GRAMMAR_BYTES = 4 * 2**20
_KEPT_GRAMMARS = 16  # compiled grammars to cache, since agents send the same tools on every turn
# The stack size of the thread that compiles grammars. llguidance, the grammar library, uses up to 16 KiB of stack for
# each nesting level of a JSON schema. Unused stack costs only address space.
_STACK_BYTES = 2**29
_NO_TEXT = b"\xff"  # llguidance treats a token whose bytes start with this as special


class Grammars:
    """Compiles and caches the grammars for constrained decoding. Thread-safe; compiling releases the GIL."""

    def __init__(self, tokenizer: Tokenizer, markup: Markup, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._markup = markup
        self._vocab_size = vocab_size
        self._stop_tokens = stop_tokens
        self._vocabulary: _native.Vocabulary | None = None
        self._lock = threading.Lock()
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def prepare(self) -> _native.Vocabulary:
        """Builds llguidance's index of the vocabulary, once. It takes seconds, so start-up calls this in advance."""
        with self._lock:
            self._vocabulary = self._vocabulary or self._load_vocabulary()
            return self._vocabulary

    def of(self, job: Job, max_tokens: int) -> GrammarSpec | None:
        reasoning, constraint, calls = self._reasoning(job, max_tokens), job.constraint, job.markup.calls
        if constraint and not constraint.each_call:
            return GrammarSpec(self._compiled(constraint, API_KEY.get()), reasoning)
        budget = reasoning if reasoning and reasoning.budget is not None else None
        if constraint and calls:
            opener, closer = self._ids(calls.opener, calls.closer)
            # `quotable` means that the model may just mention the opener in prose, and then never write the closer.
            # So the call's grammar also ends at any other marker or stop token.
            closers = (*self._ids(*self._markup.markers), *self._stop_tokens) if calls.quotable else (closer,)
            return GrammarSpec(None, budget, CallRule(opener, closers, self._compiled(constraint, API_KEY.get())))
        return GrammarSpec(None, budget) if budget else None

    def _reasoning(self, job: Job, max_tokens: int) -> ReasoningRule | None:
        markup, calls = job.markup.reasoning, job.markup.calls
        if markup is None or job.reasoning_state == "closed":
            return None
        opener, closer = self._ids(markup.opener, markup.closer)
        gap = self._tokenizer.encode(markup.gap)
        already_open = job.reasoning_state == "open"
        label = 0 if already_open else len(self._tokenizer.encode(markup.label))
        asked = job.sampling.thinking_token_budget
        budget = max_tokens if asked is None or asked < 0 else label + asked
        # An exit is a token that ends the reasoning without `closer`. If the whole answer has a grammar, exits are
        # forbidden, since they would bypass that grammar. A tool call's opener and closer are then always exits.
        # Otherwise they are exits only if the model never just mentions them in prose (they are not `quotable`).
        call_is_exit = calls and (not calls.quotable or (job.constraint and not job.constraint.each_call))
        return ReasoningRule(
            opener=opener,
            closer=closer,
            gap=gap[0] if len(gap) == 1 else None,
            exits=(*self._stop_tokens, *(self._ids(calls.opener, calls.closer) if calls and call_is_exit else ())),
            already_open=already_open,
            # Drop a budget that `max_tokens` already enforces, so that the request needs no grammar for it. Claude
            # Code, for one, sends a budget of max_tokens - 1.
            budget=budget if budget + 1 < max_tokens else None,
        )

    def _ids(self, *markers: str) -> list[int]:
        return [token for token in map(self._tokenizer.token_id, markers) if token is not None]

    def _compile(self, constraint: Constraint, _api_key: str | None) -> _native.Matcher:
        """`_api_key` is only part of the cache's key, so that no user can detect another's grammars by timing."""
        try:
            if len(constraint.lark.encode()) > MAX_GRAMMAR_BYTES:
                raise ValueError(f"its grammar is larger than {MAX_GRAMMAR_BYTES // 2**20} MiB")
            vocabulary = self.prepare()
            with ThreadPoolExecutor(1) as compiler, self._lock:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiling = compiler.submit(vocabulary.compile, constraint.lark)
                finally:
                    threading.stack_size(usual)
            return compiling.result()
        except (_native.Error, ValueError) as error:
            raise RequestError(f"`{constraint.field}` cannot be enforced: {_reason(error)}", constraint.field) from None

    def _load_vocabulary(self) -> _native.Vocabulary:
        from llguidance import _lib  # slow to import

        # Mark stop tokens and markers such as <tool_call> as special, so that a grammar never accepts them as plain
        # text. Qwen's markers are ordinary tokens, so the model could otherwise write one inside a JSON string, where
        # the reply parser would take it for a real marker.
        reserved = {*self._stop_tokens, *self._ids(*self._markup.markers)}
        tokens = [
            _NO_TEXT + b"%d" % token if token in reserved else b"" if text.startswith(_NO_TEXT) else text
            for token, text in enumerate(self._tokenizer.texts(self._vocab_size))
        ]
        return _native.Vocabulary(_lib.__file__, tokens, list(self._stop_tokens))


def _reason(error: Exception) -> str:
    """The error's message without its line and column. They refer to our generated grammar, which no user sees."""
    reason = " ".join(re.sub(r"\Aat \d+\(\d+\): |\n *\d+ \| (?s:.*)", "", str(error)).split())
    return reason if len(reason) <= 400 else f"{reason[:200]} ... {reason[-200:]}"
