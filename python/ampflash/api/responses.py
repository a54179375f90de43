"""OpenAI's Responses API (/v1/responses), which Codex uses. Stateless: each request must carry its whole input."""

import itertools
import secrets
import time
from collections.abc import Sequence

from ampflash.api.blocks import Block, Blocks, Change
from ampflash.api.errors import Refusal, StreamedRefusal
from ampflash.api.exchange import Exchange, event
from ampflash.api.responses_request import ResponsesRequest
from ampflash.api.responses_tools import Toolbox
from ampflash.api.unsupported import refuse_unsupported
from ampflash.errors import ContextOverflowError
from ampflash.generation.outputs import Delta, without_withdrawn_calls
from ampflash.generation.params import AGENT_SAMPLING_FIELDS, Sampling
from ampflash.generation.prompts import Prompts
from ampflash.schema import Json, encodable, parse_request

# For each type of output item: the prefix of its id, the name of its streamed events without their ".delta" or ".done"
# suffix (None if it has no such events), and the field of the ".done" event that holds the whole text.
_VOCABULARY = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", None, "arguments"),
}


def count_tokens(body: Json, prompts: Prompts) -> Json:
    refuse_unsupported(body)  # ignoring a field such as `previous_response_id` would give too low a count
    fields = parse_request(ResponsesRequest, body)
    tokens = prompts.chat_tokens(fields.conversation(Toolbox(fields.declared_tools())))
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}


class ResponsesExchange(Exchange):
    def __init__(self, body: Json, model: str, prompts: Prompts) -> None:
        fields = parse_request(ResponsesRequest, body)
        self._toolbox = Toolbox(fields.declared_tools())
        conversation = fields.conversation(self._toolbox)
        samplers = {name: body.get(name) for name in AGENT_SAMPLING_FIELDS}
        samplers |= {"response_format": fields.text.format} if fields.text.format else {}
        self._id = secrets.token_hex(16)
        self._constant_fields = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **encodable({"tools": fields.tools, "tool_choice": fields.tool_choice}),
            "parallel_tool_calls": conversation.parallel_tool_calls,
            "max_output_tokens": fields.max_output_tokens,
            "store": False,
        }
        self._blocks = Blocks()
        self._output: list[Json] = []
        self._status = "in_progress"
        self._created = False
        self._sequence = itertools.count()
        try:
            job = prompts.chat(conversation, parse_request(Sampling, samplers))
        except ContextOverflowError as error:
            if not fields.stream:
                raise
            # Codex recognises a context overflow only as a streamed event with this code, and not as an HTTP error.
            events = self.opening_events() + self._failure("context_length_exceeded", str(error))
            raise StreamedRefusal(str(error), events) from None
        super().__init__([job.capped(fields.max_output_tokens)], model=model, streamed=fields.stream)

    def opening_events(self) -> str:
        names, self._created = ["in_progress"] if self._created else ["created", "in_progress"], True
        return "".join(self._event(f"response.{name}", response=self._response()) for name in names)

    def keep_alive_events(self) -> str:
        # Repeat the `response.in_progress` event, because an SSE comment might not reset a client's idle timer.
        return self.opening_events()

    def delta_events(self, delta: Delta) -> str:
        events = "".join(self._block_events(change, block, delta) for change, block in self._blocks.add(delta))
        if delta.finish_reason:
            self._status = _status_after(delta)
        return events

    def closing_events(self) -> str:
        return self._event(f"response.{self._status}", response=self._response())

    def failure_events(self, refusal: Refusal) -> str:
        return self._failure("server_error", str(refusal))

    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json:
        for delta in without_withdrawn_calls(replies[0]):
            ended = [block for change, block in self._blocks.add(delta) if change == "end"]
            self._output += (self._item(block, _status_of(block, delta)) for block in ended)
        self._status = _status_after(replies[0][-1])
        return self._response()

    def _failure(self, code: str, message: str) -> str:
        self._status = "failed"
        return self._event("response.failed", response=self._response() | {"error": {"code": code, "message": message}})

    def _event(self, kind: str, **fields: object) -> str:
        return event({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)

    def _response(self) -> Json:
        return self._constant_fields | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "error": None,
            "output": self._output,
            "usage": self._usage() if self._status in ("completed", "incomplete") else None,
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
            "total_tokens": self.usage.prompt_tokens + self.usage.completion_tokens,
        }

    def _identity(self, block: Block) -> Json:
        """The fields of a block's output item that are the same in all its streamed events, such as id and type."""
        match block.kind:
            case "text":
                fields: Json = {"type": "message", "role": "assistant"}
            case "reasoning":
                fields = {"type": "reasoning", "summary": []}
            case "call":
                fields = self._toolbox.call_fields(block.name) | {"call_id": block.call_id}
        return {"id": f"{_VOCABULARY[fields['type']][0]}_{self._id}_{block.index}", **fields}

    def _item(self, block: Block, status: str) -> Json:
        item = self._identity(block) | {"status": status}
        match item["type"]:
            case "function_call":
                return item | {"arguments": block.text}
            case "custom_tool_call":
                return item | {"input": _custom_input(block)}
            case "tool_search_call":
                return item | {"arguments": block.arguments or {}}
        return item | {"content": [_part(block)] if block.pieces else []}

    def _block_events(self, change: Change, block: Block, delta: Delta) -> str:
        identity = self._identity(block)
        _, stem, whole_field = _VOCABULARY[identity["type"]]
        has_part = block.kind != "call"
        # Text, reasoning and function calls stream incrementally. Other kinds of tool call are sent whole.
        grows = has_part or identity["type"] == "function_call"
        place: Json = {"item_id": identity["id"], "output_index": block.index}
        place |= {"content_index": 0} if has_part else {}
        place_in_text: Json = place | ({"logprobs": []} if block.kind == "text" else {})
        if change == "grow":
            return self._event(f"{stem}.delta", **place_in_text, delta=block.pieces[-1]) if grows else ""
        if change == "start":
            item = self._item(block, "in_progress")
            events = self._event("response.output_item.added", output_index=block.index, item=item)
            return events + (self._event("response.content_part.added", **place, part=_part(block)) if has_part else "")
        item, events = self._item(block, _status_of(block, delta)), ""
        self._output.append(item)
        if stem:
            whole = block.text if has_part else item[whole_field]
            events += "" if grows else self._event(f"{stem}.delta", **place, delta=whole)
            events += self._event(f"{stem}.done", **place_in_text, **{whole_field: whole})
        events += self._event("response.content_part.done", **place, part=_part(block)) if has_part else ""
        return events + self._event("response.output_item.done", output_index=block.index, item=item)


def _custom_input(block: Block) -> str:
    """The input of a call to a custom tool, which takes free text in place of JSON arguments.

    The model sees such a tool as a function with one string parameter. That string is the input, whatever name the
    model gave it. If the model wrote several arguments, or one that is not a string, the input is their JSON text.
    """
    match list((block.arguments or {}).values()):
        case []:
            return ""
        case [str(value)]:
            return value
    return block.text


def _status_of(block: Block, delta: Delta) -> str:
    if block.kind == "call":
        return "incomplete" if block.arguments is None else "completed"
    return _status_after(delta)


def _status_after(delta: Delta) -> str:
    return "incomplete" if delta.finish_reason == "length" else "completed"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
