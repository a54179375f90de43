"""Turns the engine's logprobs into vLLM's form: a dictionary for each position, by token id."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ampflash.chat.tokenizer import Tokenizer
from ampflash.generation.outputs import Logprob

if TYPE_CHECKING:
    from ampflash._native import Token

_LOWEST_LOGPROB = -9999.0  # stands for -infinity, which JSON cannot hold; OpenAI uses the same value


@dataclass(frozen=True, kw_only=True)
class PromptLogprobs:
    """The logprobs of a run of consecutive prompt tokens. All of a prompt's runs arrive before its reply starts."""

    index: int  # which reply this belongs to
    first: int  # the position of rows[0] in the prompt
    rows: list[dict[int, Logprob] | None]  # None for the prompt's first token, which nothing predicts

    def with_alternatives(self, most: int) -> list[dict[int, Logprob] | None]:
        """Returns the rows, each with only the prompt's own token (the first entry) and the `most` likeliest tokens."""

        def cut(row: dict[int, Logprob]) -> dict[int, Logprob]:
            own = next(iter(row))
            return {token: entry for token, entry in row.items() if token == own or (entry.rank or 0) <= most}

        return [cut(row) if row else None for row in self.rows]


def reply_row(tokenizer: Tokenizer, token: int, logprob: float, top: Sequence[tuple[int, float]]) -> dict[int, Logprob]:
    """One generated token's logprobs: the likeliest tokens, best first, then `token` if it is not among them."""
    row = _ranked(tokenizer, top)
    row.setdefault(token, _entry(tokenizer, token, logprob, None))
    return row


def prompt_row(tokenizer: Tokenizer, token: Token) -> dict[int, Logprob]:
    """One prompt token's logprobs: that token, then the likeliest others."""
    return {token.id: _entry(tokenizer, token.id, token.logprob, token.rank)} | _ranked(tokenizer, token.top)


def _ranked(tokenizer: Tokenizer, top: Sequence[tuple[int, float]]) -> dict[int, Logprob]:
    return {token: _entry(tokenizer, token, logprob, rank) for rank, (token, logprob) in enumerate(top, 1)}


def _entry(tokenizer: Tokenizer, token: int, logprob: float, rank: int | None) -> Logprob:
    return Logprob(max(_LOWEST_LOGPROB, logprob), tokenizer.piece(token).text, rank)
