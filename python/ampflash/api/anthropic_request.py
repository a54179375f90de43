"""Translates the body of an Anthropic request to a conversation."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from ampflash.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, TranslatedConversation
from ampflash.chat.notes import as_text, warn_of_hidden_tool, warn_once
from ampflash.chat.thinking import Effort
from ampflash.errors import RequestError
from ampflash.generation.params import MaxTokens
from ampflash.generation.structure import OutputFormat
from ampflash.schema import Json, Many, Schema, parse_request

_Blocks = Annotated[
    Many[Json],
    BeforeValidator(lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content),
]


class _Message(Schema):
    role: Literal["system", "user", "assistant"]
    content: _Blocks = []

    def in_openai_form(self) -> Iterator[Json]:
        """Converts this message to OpenAI-style messages.

        Anthropic puts tool results inside a message. Each becomes a `tool` message of its own.
        """
        if self.role == "user" and "content" not in self.model_fields_set:
            raise RequestError("A user message needs `content`.", "messages")
        blocks: list[Json] = []
        for block in self.content:
            if not str(block.get("type")).endswith("tool_result"):
                blocks.append(block)
                continue
            if self.role == "assistant" and blocks:
                yield self._message(blocks)
                blocks = []
            failed = block.get("is_error") is True or block.get("status") == "failed"
            content = [block.get("content")]
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content, "is_error": failed}
        if blocks or not self.content:
            yield self._message(blocks)

    def _message(self, blocks: list[Json]) -> Json:
        content, thoughts, calls = [], [], []
        for block in blocks:
            kind = str(block.get("type"))
            if kind == "thinking":
                thoughts.append(str(block.get("thinking") or ""))
            elif kind == "redacted_thinking":
                warn_once("The model is not shown a `redacted_thinking` block, which only Anthropic can read.")
            elif kind.endswith("tool_use") and self.role == "assistant":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            else:
                content.append(block)
        return {"role": self.role, "content": content, "reasoning": "".join(thoughts) or None, "tool_calls": calls}


class _Tool(Schema):
    type: str = "custom"
    name: str | None = None
    description: str = ""
    input_schema: Json | None = None  # absent for Anthropic's built-in tools
    input_examples: Many[Json] = []
    strict: bool = False
    eager_input_streaming: bool = False

    def in_openai_form(self) -> Json:
        examples = [f"Example: {as_text(example)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return {"name": self.name, "description": description, "parameters": self.input_schema, "strict": self.strict}


class _ToolChoice(Schema):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def in_openai_form(self) -> Json | str:
        return {"name": self.name} if self.type == "tool" else "required" if self.type == "any" else self.type


class _Thinking(Schema):
    type: Effort
    budget_tokens: NonNegativeInt | None = None


class _OutputConfig(Schema):
    format: OutputFormat | None = None
    effort: Effort = None


class MessagesRequest(Schema):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: _Blocks = []
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    chat_template_kwargs: Json = {}
    max_tokens: MaxTokens = None
    stop_sequences: Many[str] = []
    output_config: _OutputConfig = _OutputConfig()
    output_format: OutputFormat | None = None  # the older name of `output_config.format`
    stream: bool = False

    def conversation(self) -> Conversation:
        system = [block for block in self.system if block.get("text") != ""]
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += (message for each in self.messages for message in each.in_openai_form())
        tools = []
        for tool in self.tools:
            if tool.type == "custom" or tool.input_schema is not None:
                tools.append({"function": tool.in_openai_form()})
            else:
                warn_of_hidden_tool(tool.type)
        # Only the chat template gets the effort. Unlike OpenAI's `reasoning_effort`, it must not turn thinking on,
        # because Claude Code sends it with every request.
        effort = {"reasoning_effort": self.output_config.effort} if self.output_config.effort else {}
        fields = {
            "messages": messages,
            "tools": tools,
            "tool_choice": self.tool_choice.in_openai_form(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "enable_thinking": self.thinking and self.thinking.type != "none",
            "chat_template_kwargs": effort | self.chat_template_kwargs,
            "continue_final_message": messages[-1]["role"] == "assistant",
        }
        return parse_request(TranslatedConversation, fields)
