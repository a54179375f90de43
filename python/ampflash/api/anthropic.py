"""Anthropic's /v1/messages, as Claude Code speaks it."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator
from pydantic_core import from_json

from ampflash.api.blocks import Block, Blocks, Change
from ampflash.api.errors import Refusal
from ampflash.api.exchange import Exchange, event
from ampflash.chat.content import Content, refuse_content
from ampflash.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation
from ampflash.generation.outputs import Delta
from ampflash.generation.params import AGENT_SAMPLING_FIELDS, Sampling
from ampflash.generation.prompts import Prompts
from ampflash.generation.structure import OutputFormat
from ampflash.schema import Json, Many, Schema, parse_request

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _Block(Schema):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = ""
    source: Json = {}

    @field_validator("type")
    @classmethod
    def _readable(cls, kind: str) -> str:
        if kind not in ("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"):
            refuse_content(kind)
        return kind

    def as_part(self) -> Json:
        return self.model_dump(include={"type", "text", "source"})


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(Schema):
    role: Literal["system", "user", "assistant"]
    content: Many[_Block]

    _listed = field_validator("content", mode="before")(_as_blocks)

    def in_openai_form(self) -> Iterator[Json]:
        results = [block for block in self.content if block.type == "tool_result"]
        yield from ({"role": "tool", "tool_call_id": block.tool_use_id, "content": block.content} for block in results)
        if len(results) < len(self.content):
            yield {
                "role": self.role,
                "content": [block.as_part() for block in self.content if block.type in ("text", "image")],
                "reasoning": "".join(block.thinking for block in self.content) or None,
                "tool_calls": [
                    {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                    for block in self.content
                    if block.type == "tool_use"
                ],
            }


class _Tool(Schema):
    name: str
    description: str | None = None
    input_schema: Json | None = None  # absent for the tools that Anthropic's own servers run


class _ToolChoice(Schema):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def in_openai_form(self) -> Json | str:
        return {"name": self.name} if self.type == "tool" else "required" if self.type == "any" else self.type


class _Thinking(Schema):
    type: str
    budget_tokens: NonNegativeInt | None = None


class _OutputConfig(Schema):
    format: OutputFormat | None = None


class _Fields(Schema):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Many[_Block] = []
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    chat_template_kwargs: Json = {}
    max_tokens: PositiveInt | None = None
    stop_sequences: Many[str] = []
    output_config: _OutputConfig = _OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    stream: bool = False

    _listed = field_validator("system", mode="before")(_as_blocks)

    def conversation(self) -> Conversation:
        system = [block.as_part() for block in self.system if block.text or block.source]
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += (message for each in self.messages for message in each.in_openai_form())
        tools = [
            {"function": {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}}
            for tool in self.tools
            if tool.input_schema is not None
        ]
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        fields = {
            "messages": messages,
            "tools": tools,
            "tool_choice": self.tool_choice.in_openai_form(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "chat_template_kwargs": thinking | self.chat_template_kwargs,
            "continue_final_message": self.messages[-1].role == "assistant",
        }
        return parse_request(Conversation, fields)


def count_tokens(body: Json, prompts: Prompts) -> Json:
    return {"input_tokens": len(prompts.chat_tokens(parse_request(_Fields, body).conversation()))}


class MessagesExchange(Exchange):
    def __init__(self, body: Json, model: str, prompts: Prompts) -> None:
        fields = parse_request(_Fields, body)
        translated: Json = {
            "stop": fields.stop_sequences,
            "response_format": fields.output_config.format or fields.output_format,
        }
        if fields.thinking and fields.thinking.budget_tokens is not None:
            translated["thinking_token_budget"] = fields.thinking.budget_tokens
        sampling = parse_request(Sampling, {name: body.get(name) for name in AGENT_SAMPLING_FIELDS} | translated)
        job = prompts.chat(fields.conversation(), sampling).capped(fields.max_tokens)
        super().__init__([job], model=model, streamed=fields.stream)
        self._id = f"msg_{secrets.token_hex(16)}"
        self._blocks = Blocks()

    def opening_events(self) -> str:
        return _event("message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None}))

    def delta_events(self, delta: Delta) -> str:
        events = "".join(_block_events(change, block) for change, block in self._blocks.add(delta))
        if delta.finish_reason:
            events += _event("message_delta", delta=_ending(delta), usage=self._usage())
        return events

    def keep_alive_events(self) -> str:
        return _event("ping")

    def closing_events(self) -> str:
        return _event("message_stop")

    def failure_events(self, refusal: Refusal) -> str:
        return event(refusal.anthropic_body(), "error")

    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json:
        blocks = [block for delta in replies[0] for change, block in self._blocks.add(delta) if change == "end"]
        return self._message([_content(block) for block in blocks], _ending(replies[0][-1]))

    def _message(self, content: list[Json], ending: Json) -> Json:
        identity = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return {**identity, "content": content, **ending, "usage": self._usage()}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # clients add up the three kinds
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _event(kind: str, **fields: object) -> str:
    return event({"type": kind, **fields}, kind)


def _ending(last: Delta) -> Json:
    if isinstance(last.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
    return {"stop_reason": _STOP_REASONS[last.finish_reason or "stop"], "stop_sequence": None}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = from_json(block.text)
    except ValueError:  # not begun, or cut short by max_tokens
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _block_events(change: Change, block: Block) -> str:
    if change == "start":
        return _event("content_block_start", index=block.index, content_block=_content(block))
    if change == "end":
        return _event("content_block_stop", index=block.index)
    kind, key = {
        "text": ("text_delta", "text"),
        "reasoning": ("thinking_delta", "thinking"),
        "call": ("input_json_delta", "partial_json"),
    }[block.kind]
    return _event("content_block_delta", index=block.index, delta={"type": kind, key: block.pieces[-1]})
