"""Translates the body of a Responses API request to a conversation."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, field_validator

from ampflash.api.responses_tools import TOOL_SEARCH, Toolbox
from ampflash.chat.content import read_content
from ampflash.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, TranslatedConversation
from ampflash.chat.json_schema import typed
from ampflash.chat.messages import CUSTOM_INPUT
from ampflash.chat.notes import as_text, described, left_out, readable_fields, warn_once
from ampflash.errors import RequestError
from ampflash.generation.params import MaxTokens
from ampflash.generation.structure import OutputFormat
from ampflash.schema import Json, Schema, parse_request

_BRINGS_TOOLS = ("tool_search_output", "additional_tools")
# A conversation may hold past calls of tools that OpenAI's servers ran, such as web search. Such a call carries its own
# result, in these fields.
_RESULT_FIELDS = ("output", "outputs", "result", "results", "error")


class _Text(Schema):
    format: OutputFormat | None = None


class ResponsesRequest(Schema):
    input: list[Json] = Field(min_length=1, max_length=MAX_MESSAGES)
    instructions: str | None = None
    tools: list[Json] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}
    chat_template_kwargs: Json = {}
    text: _Text = _Text()
    max_output_tokens: MaxTokens = None
    top_logprobs: Literal[0] = 0
    stream: bool = False

    @field_validator("input", mode="before")
    @classmethod
    def _listed(cls, items: object) -> object:
        return [{"content": items}] if isinstance(items, str) else items

    def declared_tools(self) -> list[Json]:
        return self.tools + [
            tool for item in self.input if item.get("type") in _BRINGS_TOOLS for tool in _tools_in(item)
        ]

    def conversation(self, toolbox: Toolbox) -> Conversation:
        messages: list[Json] = []
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in (*opening, *self.input):
            for message in _as_messages(item, toolbox):
                _append(messages, message)
        for message in messages:
            message["reasoning"] = "".join(message.get("reasoning", ())) or None
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            raise RequestError("A `tool_choice` of allowed tools is not supported. Shorten `tools`.", "tool_choice")
        fields = self.model_dump(include={"parallel_tool_calls", "reasoning", "chat_template_kwargs"}) | {
            "messages": messages,
            "tools": [{"function": function} for function in toolbox.functions],
            "tool_choice": choice if isinstance(choice, str) else {"name": toolbox.shown_name(choice)},
        }
        return parse_request(TranslatedConversation, fields)


def _tools_in(item: Json) -> list[Json]:
    return [typed(tool, dict) for tool in typed(item.get("tools"), list)]


def _append(messages: list[Json], message: Json) -> None:
    """Appends a message, merging adjacent assistant items, and adjacent system items, into one message."""
    if not (messages and message["role"] == messages[-1]["role"] and message["role"] in ("system", "assistant")):
        messages.append(message)
        return
    for key in message.keys() - {"role"}:
        messages[-1].setdefault(key, []).extend(message[key])


def _as_messages(item: Json, toolbox: Toolbox) -> Iterator[Json]:
    """Converts one input item to chat messages.

    In system and assistant messages, every field but `role` is a list, so that `_append` can merge by concatenating.
    """
    kind = str(item.get("type") or "message")
    call_id = item.get("call_id") or item.get("id")
    if kind == "message" and ("content" in item or "role" in item):
        role = item.get("role") or "user"
        message = {"role": "system" if role == "developer" else role, "content": [item.get("content")]}
        if role == "tool":  # some clients put chat completions' `tool` messages and `tool_calls` in `input`
            message["tool_call_id"] = item.get("tool_call_id")
        yield message | {"tool_calls": list(typed(item.get("tool_calls"), list))}
    elif kind == "reasoning":
        if not (text := read_content([item.get("content") or item.get("summary")])) and item.get("encrypted_content"):
            warn_once("The model is not shown encrypted reasoning, which only OpenAI can read.")
        yield {"role": "assistant", "reasoning": [text if isinstance(text, str) else ""]}
    elif kind.endswith("_call"):
        yield from _call(item, call_id, toolbox)
    elif kind == "tool_search_output":
        names = [function["name"] for function in Toolbox(_tools_in(item)).functions]
        yield {"role": "tool", "tool_call_id": call_id, "content": f"Tools found: {', '.join(names) or 'none'}"}
    elif kind.endswith("_output"):
        content = [item["output"] if "output" in item else readable_fields(item)]
        failed = item.get("status") == "failed"
        yield {
            "role": "tool",
            "tool_call_id": call_id,
            "name": item.get("name"),
            "content": content,
            "is_error": failed,
        }
    elif kind not in _BRINGS_TOOLS:
        yield {"role": "system", "content": [described({"type": "item_reference"} | item)]}


def _call(item: Json, call_id: object, toolbox: Toolbox) -> Iterator[Json]:
    kind = item["type"].removesuffix("_call")
    fields = readable_fields(item)
    results = {key: fields.pop(key) for key in _RESULT_FIELDS if key in fields}
    arguments: object = item.get("arguments") if kind in ("function", TOOL_SEARCH, "mcp") else fields
    if kind == "custom_tool":
        arguments = {CUSTOM_INPUT: item.get("input")}
    name = toolbox.shown_name(item | {"type": kind})
    yield {"role": "assistant", "tool_calls": [{"id": call_id, "function": {"name": name, "arguments": arguments}}]}
    if kind == "image_generation":
        yield {"role": "tool", "tool_call_id": call_id, "content": left_out("a generated image")}
    elif results or (kind.endswith("_search") and "call_id" not in item):
        # OpenAI's servers ran this tool, so no separate item holds its result.
        yield {"role": "tool", "tool_call_id": call_id, "content": as_text(results or item.get("status"))}
