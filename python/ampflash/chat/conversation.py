"""A conversation in OpenAI's shape, which every dialect translates to, and its rendering as a prompt."""

import re
import secrets
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, AliasPath, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import from_json

from ampflash.chat.content import Content, Part
from ampflash.chat.lark import within_limits
from ampflash.chat.template import ChatTemplate
from ampflash.errors import RequestError
from ampflash.schema import Json, Schema

MAX_MESSAGES = 4096
MAX_TOOLS = 512
# Claude Code's first system block. It means nothing to the model, and as it changes it would defeat prefix reuse.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\s*")


class _PastFunction(Schema):
    name: str
    arguments: Json = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _decode(cls, value: object) -> object:
        """The API carries arguments as JSON text, and templates want the object."""
        try:
            return from_json(value.strip() or "{}") if isinstance(value, str) else value
        except ValueError as error:
            raise ValueError(f"the arguments are not valid JSON ({error})") from None


class _PastCall(Schema):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _PastFunction


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning: str | None = Field(default=None, validation_alias=AliasChoices("reasoning", "reasoning_content"))
    tool_calls: list[_PastCall] = Field(default=[], max_length=MAX_TOOLS)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _content_suits_role(self) -> "Message":
        if self.role == "user" and "content" not in self.model_fields_set:
            raise ValueError("a user message needs `content`")
        if self.parts and self.role not in ("user", "tool"):
            raise ValueError("only user and tool messages may hold images")
        return self

    @property
    def parts(self) -> list[Part]:
        """Empty without images."""
        return [] if isinstance(self.content, str) else self.content

    def for_template(self) -> Json:
        message = self.model_dump(exclude_none=True, exclude=set() if self.tool_calls else {"tool_calls"})
        if self.parts:
            message["content"] = [part.model_dump(include={"type", part.type}) for part in self.parts]
        if self.role == "developer":  # few templates know this newer name
            message["role"] = "system"
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        return message


class _Function(Schema):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Annotated[Json, AfterValidator(within_limits)] | None = None


class _Tool(Schema):
    type: Literal["function"] = "function"
    function: _Function


class _NamedChoice(Schema):
    type: Literal["function"] = "function"
    name: str = Field(validation_alias=AliasChoices(AliasPath("function", "name"), "name"))


class Conversation(Schema):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @field_validator("messages")
    @classmethod
    def _without_billing_header(cls, messages: list[Message]) -> list[Message]:
        first, *rest = messages
        if first.role != "system" or not (header := _BILLING_HEADER.match(str(first.content))):
            return messages
        content = header.string[header.end() :]
        return [first.model_copy(update={"content": content}), *rest] if content or not rest else rest

    @field_validator("tool_choice")
    @classmethod
    def _possible(cls, choice: object, fields: ValidationInfo) -> object:
        names = [tool.function.name for tool in fields.data.get("tools", [])]
        if isinstance(choice, _NamedChoice) and choice.name not in names:
            raise ValueError(f"`tools` has no function named {choice.name!r:.80}")
        if choice == "required" and not names:
            raise ValueError("a call is required, but `tools` has no function")
        return choice

    @property
    def image_urls(self) -> list[str]:
        return [part.image_url for message in self.messages for part in message.parts if part.type == "image"]

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def bars_calls(self) -> bool:
        """`none` in a conversation that has called tools. They stay in the prompt, whose opening is likely cached."""
        return bool(self.tools) and self.tool_choice == "none" and any(message.tool_calls for message in self.messages)

    @property
    def shows_tools(self) -> bool:
        return self.offers_tools or self.bars_calls

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, _NamedChoice)

    @property
    def callable_functions(self) -> list[_Function]:
        choice = self.tool_choice
        return [tool.function for tool in self.tools if isinstance(choice, str) or tool.function.name == choice.name]

    def with_text_before_calls(self) -> "Conversation":
        """Splits each message that has both text and calls in two, in the order in which the model wrote them."""
        messages = []
        for message in self.messages:
            if message.tool_calls and str(message.content).strip():
                messages.append(message.model_copy(update={"tool_calls": []}))
                message = message.model_copy(update={"content": "", "reasoning": None})
            messages.append(message)
        return self.model_copy(update={"messages": messages})

    def render(self, template: ChatTemplate) -> str:
        variables: Json = {}
        if self.reasoning_effort is not None:
            variables = {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        messages = [message.for_template() for message in self.messages]
        # The prompt of a message to be continued ends where this mark comes out, before the turn is closed.
        mark = secrets.token_hex(16)
        if self.continue_final_message:
            messages[-1]["content"] += [{"type": "text", "text": mark}] if self.messages[-1].parts else mark
        text = template.render(
            messages,
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools] if self.shows_tools else (),
            add_generation_prompt=self.add_generation_prompt and not self.continue_final_message,
            variables=variables | self.chat_template_kwargs,
        )
        if self.continue_final_message and mark not in text:
            raise RequestError("The chat template drops the text of the last message.", "continue_final_message")
        return text.partition(mark)[0]
