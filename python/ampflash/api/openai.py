"""OpenAI's /v1/chat/completions and /v1/completions, with vLLM's extra fields."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveInt, StrictInt, field_validator

from ampflash.api.errors import Refusal
from ampflash.api.exchange import Exchange, event
from ampflash.chat.conversation import Conversation
from ampflash.chat.reply_parser import ToolCall
from ampflash.errors import RequestError
from ampflash.generation.job import Job
from ampflash.generation.outputs import Delta, Logprob, join_deltas
from ampflash.generation.params import MAX_LOGPROBS, Sampling
from ampflash.generation.prompts import Prompts
from ampflash.schema import Json, Many, Schema, parse_request

MAX_REPLIES = 1024  # prompts times n


class _StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _SharedFields(Schema):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    return_drafted: bool = False
    return_tokens_as_token_ids: bool = False


class _ChatFields(_SharedFields):
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = False
    echo: bool = False


class _CompletionFields(_SharedFields):
    prompt: Many[str | Many[StrictInt]] = Field(max_length=MAX_REPLIES)
    add_special_tokens: bool = True
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _batched(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_batch else [prompt]


class _OpenAIExchange(Exchange):
    """What the two routes share: the envelope, the usage and the order of events."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, jobs: Sequence[Job], model: str, fields: _SharedFields) -> None:
        super().__init__(jobs, model=model, streamed=fields.stream)
        self._fields = fields
        self._id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        self._created = int(time.time())
        self._alternatives = jobs[0].sampling.logprobs
        self._unfinished = self.replies

    @abstractmethod
    def _choice(self, deltas: Sequence[Delta]) -> Json:
        """The route's own fields of a choice, for one delta of a stream or all of a reply."""

    def opening_events(self) -> str:
        return ""

    def delta_events(self, delta: Delta) -> str:
        self._unfinished -= delta.finish_reason is not None
        choices = [self._full_choice([delta])]
        return self._chunk(choices) if self._unfinished else self._chunk(choices, timings=self._timings())

    def keep_alive_events(self) -> str:
        return ": keep-alive\n\n"

    def closing_events(self) -> str:
        usage = self._chunk([], timings=self._timings()) if self._fields.stream_options.include_usage else ""
        return usage + "data: [DONE]\n\n"

    def failure_events(self, refusal: Refusal) -> str:
        return event(refusal.openai_body()) + "data: [DONE]\n\n"

    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json:
        choices = [self._full_choice(reply) for reply in replies]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage(), "timings": self._timings()}

    def _full_choice(self, deltas: Sequence[Delta]) -> Json:
        last = deltas[-1]
        choice = {
            "index": last.index,
            **self._choice(deltas),
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
        }
        if self._fields.return_token_ids:
            choice["token_ids"] = [delta.token_id for delta in deltas]
        if self._fields.return_drafted:
            choice["drafted"] = [delta.drafted for delta in deltas]
        return choice

    def _chunk(self, choices: list[Json], **extra: object) -> str:
        options = self._fields.stream_options
        if options.include_usage:
            extra["usage"] = self._usage() if options.continuous_usage_stats or not choices else None
        return event(self._envelope(self.chunk_object, choices) | extra)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self.model, "choices": choices}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _timings(self) -> Json:
        """llama.cpp's. The prompt's time includes any wait in the queue."""
        usage = self.usage
        read, decoding = usage.prompt_tokens - usage.cached_tokens, usage.last_token_seconds - usage.first_token_seconds
        decoded = usage.completion_tokens - self.replies  # a reply's first token comes with the prefill
        return {
            "cache_n": usage.cached_tokens,
            "prompt_n": read,
            "prompt_ms": 1000 * usage.first_token_seconds,
            "prompt_per_second": read / usage.first_token_seconds,
            "predicted_n": usage.completion_tokens,
            "predicted_ms": 1000 * decoding,
            "predicted_per_second": decoded / decoding if decoding else 0.0,
            "draft_n": usage.drafted,
            "draft_n_accepted": usage.accepted,
        }

    def _token_name(self, token: int, entry: Logprob) -> str:
        return f"token_id:{token}" if self._fields.return_tokens_as_token_ids else entry.decoded_token


class ChatExchange(_OpenAIExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Json, model: str, prompts: Prompts) -> None:
        fields = parse_request(_ChatFields, body)
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if fields.echo:
            raise RequestError("`echo` is supported on /v1/completions only. Leave it out.", "echo")
        renamed = {
            "max_tokens": fields.max_completion_tokens or body.get("max_tokens"),
            "logprobs": fields.top_logprobs if fields.logprobs else None,
        }
        job = prompts.chat(
            parse_request(Conversation, body),
            parse_request(Sampling, body | renamed),
            add_special_tokens=fields.add_special_tokens,
        )
        super().__init__([job], model, fields)
        self._tokenizer = prompts.tokenizer
        self._prompt_ids = {"prompt_token_ids": job.prompt} if fields.return_token_ids else {}
        self._announced_calls: set[str] = set()

    def opening_events(self) -> str:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._chunk([{"index": index, **role}], **self._prompt_ids) for index in range(self.replies))

    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json:
        return super().whole(replies) | self._prompt_ids

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        logprobs = None if self._alternatives is None else {"content": [self._logprobs(delta) for delta in deltas]}
        if self.streamed:
            return {"delta": self._delta(deltas[0]), "logprobs": logprobs}
        return {"message": self._message(deltas), "logprobs": logprobs}

    def _message(self, deltas: Sequence[Delta]) -> Json:
        reply = join_deltas(deltas)
        return {
            "role": "assistant",
            "content": reply.text or (None if reply.tool_calls or reply.reasoning else ""),
            **_both_names(reply.reasoning),
            "tool_calls": [_whole_call(call) for call in reply.tool_calls],
        }

    def _delta(self, delta: Delta) -> Json:
        fields: Json = _both_names(delta.reasoning) if delta.reasoning else {}
        if delta.tool_calls:
            fields["tool_calls"] = [self._call_piece(piece) for piece in delta.tool_calls]
        return fields | {"content": delta.text} if delta.text or not fields else fields

    def _call_piece(self, piece: ToolCall) -> Json:
        if piece.id in self._announced_calls:
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        self._announced_calls.add(piece.id)
        return {"index": piece.index, **_whole_call(piece)}

    def _logprobs(self, delta: Delta) -> Json:
        entries = {
            token: {
                "token": self._token_name(token, entry),
                "logprob": entry.logprob,
                "bytes": list(self._tokenizer.piece(token).data),
            }
            for token, entry in (delta.logprobs or {}).items()
        }
        return entries[delta.token_id] | {"top_logprobs": list(entries.values())[: self._alternatives]}


class CompletionExchange(_OpenAIExchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Json, model: str, prompts: Prompts) -> None:
        fields = parse_request(_CompletionFields, body)
        # As in vLLM, an absent limit means 16 tokens and a null one means none.
        sampling = parse_request(Sampling, {"max_tokens": 16} | body)
        if len(fields.prompt) * sampling.n > MAX_REPLIES:
            raise RequestError(f"A request may ask for at most {MAX_REPLIES} replies (prompts times `n`).", "n")
        if fields.echo and sampling.logprobs is not None:
            raise RequestError("`echo` with `logprobs` is not supported: prompts get no logprobs.", "echo")
        jobs = [
            prompts.completion(prompt, sampling, add_special_tokens=fields.add_special_tokens)
            for prompt in fields.prompt
        ]
        super().__init__(jobs, model, fields)
        self._echoes = [
            (prompt if isinstance(prompt, str) else prompts.tokenizer.decode(job.prompt)) if fields.echo else ""
            for prompt, job in zip(fields.prompt, jobs, strict=True)
        ]
        self._written: dict[int, int] = {}  # characters so far, by reply

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        index = deltas[0].index
        prompt_index = index // self.jobs[0].sampling.n
        choice: Json = {}
        if index not in self._written:
            deltas = [replace(deltas[0], text=self._echoes[prompt_index] + deltas[0].text), *deltas[1:]]
            if self._fields.return_token_ids:
                choice["prompt_token_ids"] = self.jobs[prompt_index].prompt
        offsets = [self._written.get(index, 0)]
        for delta in deltas:
            offsets.append(offsets[-1] + len(delta.text))
        self._written[index] = offsets.pop()
        logprobs = None if self._alternatives is None else self._logprobs(deltas) | {"text_offset": offsets}
        return {"text": "".join(delta.text for delta in deltas), "logprobs": logprobs, **choice}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        rows = [(delta.token_id, delta.logprobs or {}) for delta in deltas]
        return {
            "tokens": [self._token_name(token, row[token]) for token, row in rows],
            "token_logprobs": [row[token].logprob for token, row in rows],
            "top_logprobs": [self._by_name(row) for _, row in rows],
        }

    def _by_name(self, row: dict[int, Logprob]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, entry in row.items():  # of two tokens that read alike, the likelier stays
            named.setdefault(self._token_name(token, entry), entry.logprob)
        return named


def _both_names(reasoning: str | None) -> Json:
    """Clients are split over the field's name."""
    return {"reasoning": reasoning, "reasoning_content": reasoning}


def _whole_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
