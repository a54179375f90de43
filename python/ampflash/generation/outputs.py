"""The results of generation: a stream of deltas, and the whole replies that they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from ampflash.chat.reply_parser import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float  # from the model's own distribution, before temperature and masks
    decoded_token: str
    rank: int | None = None  # 1 for the likeliest token; None for a generated token outside the top logprobs


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one token adds to a reply. Its text may be empty, or include earlier tokens' text that was held back."""

    index: int  # which reply this belongs to, if several were asked for
    token_id: int
    drafted: bool  # the token was an accepted draft
    text: str
    reasoning: str | None  # the text added to the reasoning; None if the token is outside the reasoning
    tool_calls: Sequence[ToolCall]
    logprobs: dict[int, Logprob] | None  # the likeliest tokens, best first, then `token_id` if not among them
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the request's own stop string or stop token, if one ended the reply
    # The id of a partly streamed tool call that has turned out to be malformed. `text` then holds the call's raw text.
    withdrawn_call: str | None = None
    has_token: bool = True  # False if `max_tokens` is 0: the reply's only delta then just carries the finish reason


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    reasoning: str | None
    tool_calls: list[ToolCall]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]  # one for each of the `n` replies
    # For each prompt token, the logprobs of that token and of the likeliest alternatives. The first entry is None.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = field(default=0, compare=False)  # prompt tokens found in the prefix cache


def with_tokens(deltas: Sequence[Delta]) -> list[Delta]:
    return [delta for delta in deltas if delta.has_token]


def without_withdrawn_calls(deltas: Sequence[Delta]) -> Sequence[Delta]:
    """Drops the fragments of tool calls that turned out to be malformed.

    This is for unstreamed replies. A stream has already sent those fragments.
    """
    if not (ids := {delta.withdrawn_call for delta in deltas} - {None}):
        return deltas
    return [replace(delta, tool_calls=[each for each in delta.tool_calls if each.id not in ids]) for delta in deltas]


def join_deltas(deltas: Sequence[Delta]) -> CompletionOutput:
    """Joins the deltas of one reply. Unstreamed replies are built this way, so that they match streamed ones."""
    pieces = (piece for delta in without_withdrawn_calls(deltas) for piece in delta.tool_calls)
    calls = [list(group) for _, group in groupby(pieces, key=lambda piece: piece.index)]
    return CompletionOutput(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        token_ids=[delta.token_id for delta in with_tokens(deltas)],
        reasoning="".join(delta.reasoning or "" for delta in deltas) or None,
        tool_calls=[
            replace(call[0], index=index, arguments="".join(piece.arguments for piece in call))
            for index, call in enumerate(calls)
        ],
        logprobs=[delta.logprobs for delta in deltas if delta.logprobs] or None,
        finish_reason=deltas[-1].finish_reason,
        stop_reason=deltas[-1].stop_reason,
    )
