"""Turns one reply's tokens into streamed output: detokenizes, parses reasoning and calls, and applies stop strings."""

import codecs
from collections.abc import Sequence

from ampflash.chat.quoting import QuotingParser
from ampflash.chat.reply_parser import ReplyParser
from ampflash.chat.stop_strings import StopStrings
from ampflash.chat.tokenizer import Tokenizer
from ampflash.generation.job import Job
from ampflash.generation.logprobs import reply_row
from ampflash.generation.outputs import Delta, FinishReason


class Reply:
    """Detokenizes and parses one reply.

    It takes one token at a time, so the result does not depend on how many tokens each engine step produced.
    """

    def __init__(self, job: Job, index: int, tokenizer: Tokenizer) -> None:
        self._job = job
        self._index = index
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopStrings(job.sampling.stop, keep_stop=job.sampling.include_stop_str_in_output)
        self._parser = _parser_for(job)
        self._markers = {tokenizer.token_id(marker): marker for marker in job.markup.markers}
        self._length = 0

    def add(
        self,
        token: int,
        logprob: float,
        top: Sequence[tuple[int, float]],
        finish: FinishReason | None = None,
        *,
        drafted: bool = False,
    ) -> Delta:
        """Returns the delta for the next token. `finish` is set if the engine ended the reply with this token.

        A delta with a finish_reason ends the reply.
        """
        sampling = self._job.sampling
        if sampling.max_tokens == 0:  # the engine always generates a token, which is discarded here
            return self._ending_without(token)
        top = top[: sampling.logprobs]
        self._length += 1
        stop_reason: str | int | None = token if finish == "stop" and token in sampling.stop_token_ids else None
        if finish != "stop" or sampling.include_stop_str_in_output:
            self._read(token)
        if self._job.one_call_only and self._parser.finished_calls:
            finish = "stop"
        if finish:
            self._flush_bytes()
            ended_by_itself = finish == "stop" and stop_reason is None
            self._parser.finish(complete=ended_by_itself)
            if ended_by_itself and self._parser.finished_calls:
                finish = "tool_calls"
        parsed = self._parser.take()
        text = self._stops.feed(parsed.content, armed=self._length > sampling.min_tokens)
        if self._stops.found is not None:
            finish, stop_reason = "stop", self._stops.found
        elif finish or token in self._markers:
            text += self._stops.flush()
        return Delta(
            index=self._index,
            token_id=token,
            drafted=drafted,
            text=text,
            reasoning=parsed.reasoning if self._job.include_reasoning else parsed.reasoning and "",
            tool_calls=parsed.calls,
            logprobs=None if sampling.logprobs is None else reply_row(self._tokenizer, token, logprob, top),
            finish_reason=finish,
            stop_reason=stop_reason,
            withdrawn_call=parsed.withdrawn_call,
        )

    def _ending_without(self, token: int) -> Delta:
        return Delta(
            index=self._index,
            token_id=token,
            has_token=False,
            drafted=False,
            text="",
            reasoning=None,
            tool_calls=(),
            logprobs=None,
            finish_reason="length",
            stop_reason=None,
        )

    def _read(self, token: int) -> None:
        if token in self._markers:
            self._flush_bytes()
            self._parser.feed_marker(self._markers[token])
            return
        piece = self._tokenizer.piece(token)
        # A tool call keeps its special tokens, since its arguments would be wrong without them.
        hidden = piece.special and self._job.sampling.skip_special_tokens and not self._parser.in_call
        self._parser.feed(self._decoder.decode(b"" if hidden else piece.data))

    def _flush_bytes(self) -> None:
        self._parser.feed(self._decoder.decode(b"", final=True))


def _parser_for(job: Job) -> ReplyParser | QuotingParser:
    in_reasoning = job.reasoning_state == "open"
    if job.markup.quotable:
        return QuotingParser(job.markup, job.functions, in_reasoning=in_reasoning, one_call_only=job.one_call_only)
    return ReplyParser(job.markup, job.functions, in_reasoning=in_reasoning)
