"""OpenAI's /v1/responses, as Codex speaks it. Nothing is stored: each request brings its whole input."""

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Literal

from pydantic import Field, PositiveInt, field_validator, model_validator

from ampflash.api.blocks import Block, Blocks, Change
from ampflash.api.errors import Refusal
from ampflash.api.exchange import Exchange, event
from ampflash.chat.content import Content
from ampflash.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation
from ampflash.generation.outputs import Delta
from ampflash.generation.params import AGENT_SAMPLING_FIELDS, Sampling
from ampflash.generation.prompts import Prompts
from ampflash.generation.structure import OutputFormat
from ampflash.schema import Json, Schema, parse_request

# By kind of block: the prefix of its item's id, the stem of its events' names, and the field of its whole text.
_VOCABULARY = {
    "text": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "call": ("fc", "response.function_call_arguments", "arguments"),
}


class _Item(Schema):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = ""

    @model_validator(mode="after")
    def _images_only_from_users(self) -> "_Item":
        if not isinstance(self.content, str) and (self.type, self.role) != ("message", "user"):
            raise ValueError("only user messages and function outputs may hold images")
        return self


class _Reasoning(Schema):
    effort: str | None = None


class _Text(Schema):
    format: OutputFormat | None = None


class _Fields(Schema):
    input: list[_Item] = Field(min_length=1, max_length=MAX_MESSAGES)
    instructions: str | None = None
    tools: list[Json] = Field(default=[], max_length=MAX_TOOLS)
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    max_output_tokens: PositiveInt | None = None
    top_logprobs: Literal[0] = 0
    stream: bool = False

    @field_validator("input", mode="before")
    @classmethod
    def _listed(cls, items: object) -> object:
        return [{"content": items}] if isinstance(items, str) else items

    def messages(self) -> list[Json]:
        items = [_Item(role="system", content=self.instructions), *self.input] if self.instructions else self.input
        messages: list[Json] = []
        for role, group in itertools.groupby(items, key=_speaker):
            if role == "tool":
                messages += ({"role": role, "tool_call_id": item.call_id, "content": item.output} for item in group)
            elif role == "user":
                messages += ({"role": role, "content": item.content} for item in group)
            else:  # templates expect one system message, and one message for all that the model did in a turn
                messages.append(_merged(role, list(group)))
        return messages


def _speaker(item: _Item) -> str:
    if item.type == "message":
        return "system" if item.role == "developer" else item.role
    return "tool" if item.type == "function_call_output" else "assistant"


def _merged(role: str, items: Sequence[_Item]) -> Json:
    return {
        "role": role,
        "content": [item.content for item in items if item.type == "message"],
        "reasoning": "".join(str(item.content) for item in items if item.type == "reasoning") or None,
        "tool_calls": [
            {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            for item in items
            if item.type == "function_call"
        ],
    }


class ResponsesExchange(Exchange):
    def __init__(self, body: Json, model: str, prompts: Prompts) -> None:
        fields = parse_request(_Fields, body)
        # Tools of other types, such as web search, run on OpenAI's servers or need a grammar. The model is not told.
        functions = [tool for tool in fields.tools if tool.get("type") == "function"]
        alike = {name: body.get(name) for name in ("tool_choice", "parallel_tool_calls", "chat_template_kwargs")}
        translated = {
            "messages": fields.messages(),
            "tools": [{"function": function} for function in functions],
            "reasoning_effort": fields.reasoning.effort,
        }
        conversation = parse_request(Conversation, alike | translated)
        samplers = {name: body.get(name) for name in AGENT_SAMPLING_FIELDS} | {"response_format": fields.text.format}
        job = prompts.chat(conversation, parse_request(Sampling, samplers)).capped(fields.max_output_tokens)
        super().__init__([job], model=model, streamed=fields.stream)
        self._id = secrets.token_hex(16)
        self._constant_fields = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": functions,
            "tool_choice": conversation.model_dump(include={"tool_choice"})["tool_choice"],
            "parallel_tool_calls": conversation.parallel_tool_calls,
            "max_output_tokens": fields.max_output_tokens,
            "store": False,
        }
        self._blocks = Blocks()
        self._output: list[Json] = []
        self._status = "in_progress"
        self._created = False
        self._sequence = itertools.count()

    def opening_events(self) -> str:
        names, self._created = ["in_progress"] if self._created else ["created", "in_progress"], True
        return "".join(self._event(f"response.{name}", response=self._response()) for name in names)

    def keep_alive_events(self) -> str:
        return self.opening_events()  # a client's idle timer may not count comments

    def delta_events(self, delta: Delta) -> str:
        events = "".join(self._block_events(change, block, delta) for change, block in self._blocks.add(delta))
        if delta.finish_reason:
            self._status = _status_after(delta)
        return events

    def closing_events(self) -> str:
        return self._event(f"response.{self._status}", response=self._response())

    def failure_events(self, refusal: Refusal) -> str:
        self._status = "failed"
        error = {"code": "server_error", "message": str(refusal)}
        return self._event("response.failed", response=self._response() | {"error": error})

    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json:
        for delta in replies[0]:
            ended = [block for change, block in self._blocks.add(delta) if change == "end"]
            self._output += (self._item(block, _status_after(delta)) for block in ended)
        self._status = _status_after(replies[0][-1])
        return self._response()

    def _event(self, kind: str, **fields: object) -> str:
        return event({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)

    def _response(self) -> Json:
        usage = {
            "input_tokens": self.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
            "total_tokens": self.usage.prompt_tokens + self.usage.completion_tokens,
        }
        return self._constant_fields | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "error": None,
            "output": self._output,
            "usage": None if self._status == "in_progress" else usage,
        }

    def _item_id(self, block: Block) -> str:
        return f"{_VOCABULARY[block.kind][0]}_{self._id}_{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        content = [_part(block)] if block.pieces else []
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}

    def _block_events(self, change: Change, block: Block, delta: Delta) -> str:
        _, stem, whole_field = _VOCABULARY[block.kind]
        has_part = block.kind != "call"
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {"content_index": 0} if has_part else {}
        extra: Json = {"logprobs": []} if block.kind == "text" else {}
        if change == "grow":
            return self._event(f"{stem}.delta", **place, **extra, delta=block.pieces[-1])
        if change == "start":
            item = self._item(block, "in_progress")
            events = self._event("response.output_item.added", output_index=block.index, item=item)
            return events + (self._event("response.content_part.added", **place, part=_part(block)) if has_part else "")
        self._output.append(self._item(block, _status_after(delta)))
        events = self._event(f"{stem}.done", **place, **extra, **{whole_field: block.text})
        events += self._event("response.content_part.done", **place, part=_part(block)) if has_part else ""
        return events + self._event("response.output_item.done", output_index=block.index, item=self._output[-1])


def _status_after(delta: Delta) -> str:
    return "incomplete" if delta.finish_reason == "length" else "completed"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
