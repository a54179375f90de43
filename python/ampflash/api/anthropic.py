"""Anthropic's Messages API (/v1/messages), which Claude Code uses."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from ampflash.api.anthropic_request import MessagesRequest
from ampflash.api.blocks import Block, Blocks, Change, split_calls
from ampflash.api.errors import Refusal
from ampflash.api.exchange import Exchange, event
from ampflash.chat.reply_parser import ToolCall
from ampflash.generation.outputs import Delta, without_withdrawn_calls
from ampflash.generation.params import AGENT_SAMPLING_FIELDS, Sampling
from ampflash.generation.prompts import Prompts
from ampflash.schema import Json, parse_request

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def count_tokens(body: Json, prompts: Prompts) -> Json:
    return {"input_tokens": len(prompts.chat_tokens(parse_request(MessagesRequest, body).conversation()))}


class MessagesExchange(Exchange):
    def __init__(self, body: Json, model: str, prompts: Prompts) -> None:
        fields = parse_request(MessagesRequest, body)
        translated: Json = {
            "stop": fields.stop_sequences,
            "response_format": fields.output_config.format or fields.output_format or body.get("response_format"),
        }
        if fields.thinking and fields.thinking.budget_tokens is not None:
            translated["thinking_token_budget"] = fields.thinking.budget_tokens
        sampling = parse_request(Sampling, {name: body.get(name) for name in AGENT_SAMPLING_FIELDS} | translated)
        job = prompts.chat(fields.conversation(), sampling).capped(fields.max_tokens)
        super().__init__([job], model=model, streamed=fields.stream)
        self._id = f"msg_{secrets.token_hex(16)}"
        self._blocks = Blocks()
        self._eager_tools = {tool.name for tool in fields.tools if tool.eager_input_streaming}
        self._held: list[ToolCall] = []  # fragments of the latest tool call that have not been sent yet

    def opening_events(self) -> str:
        return _event("message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None}))

    def delta_events(self, delta: Delta) -> str:
        deltas = self._with_calls_held(delta)
        events = "".join(_block_events(change, block) for each in deltas for change, block in self._blocks.add(each))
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
        deltas = without_withdrawn_calls(replies[0])
        blocks = [block for delta in deltas for change, block in self._blocks.add(delta) if change == "end"]
        return self._message([_content(block) for block in blocks], _ending(replies[0][-1]))

    def _with_calls_held(self, delta: Delta) -> list[Delta]:
        """Returns the deltas to send now. A tool call's fragments are held back until the call is complete.

        The call may still turn out to be malformed, and Anthropic's clients would run the part that they had received.
        Calls of tools that set `eager_input_streaming` are not held back.
        """
        released: list[Delta] = []
        if self._held and self._held[0].id == delta.withdrawn_call:
            self._held = []
        rest_of_held_call, new_calls = split_calls(delta, self._held[0].id if self._held else "")
        self._held += rest_of_held_call
        if self._held and (new_calls or delta.text or delta.reasoning):
            released.append(replace(delta, text="", reasoning=None, tool_calls=self._held, finish_reason=None))
            self._held = []
        self._held += new_calls
        pieces: list[ToolCall] = []
        if delta.finish_reason or (self._held and self._held[0].name in self._eager_tools):
            pieces, self._held = self._held, []
        return [*released, replace(delta, tool_calls=pieces)]

    def _message(self, content: list[Json], ending: Json) -> Json:
        identity = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return {**identity, "content": content, **ending, "usage": self._usage()}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # Anthropic counts cached tokens separately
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
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments or {}}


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
