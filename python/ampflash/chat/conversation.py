"""A conversation in the shape of OpenAI's chat completions. Every API's request is translated to it."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, AliasChoices, AliasPath, Field, ValidationInfo, field_validator

from ampflash.chat.history import with_results_in_place
from ampflash.chat.lark import within_limits
from ampflash.chat.messages import MAX_NAME_LENGTH, Message
from ampflash.chat.thinking import Effort, TemplateVariables
from ampflash.schema import Json, Schema

MAX_MESSAGES = 4096
MAX_TOOLS = 512
# Claude Code starts its system prompt with this line. The line varies between requests, which would defeat prefix
# caching, so it is removed.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\s*")


class Function(Schema):
    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)
    description: str | None = None
    parameters: Annotated[Json, AfterValidator(within_limits)] | None = None
    response: Json | None = None  # the schema of the function's results, as in Gemini's API
    strict: bool = Field(default=False, exclude=True)


class _Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class _NamedChoice(Schema):
    type: Literal["function"] = "function"
    name: str = Field(validation_alias=AliasChoices(AliasPath("function", "name"), "name"))


class Conversation(Schema):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # Validation reorders these so that each tool result follows its call.
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort = Field(
        default=None, validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort"))
    )
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    chat_template_kwargs: TemplateVariables = {}

    @field_validator("messages")
    @classmethod
    def _tidied(cls, messages: list[Message], fields: ValidationInfo) -> list[Message]:
        first, *rest = messages
        if first.role == "system" and (header := _BILLING_HEADER.match(str(first.content))):
            content = header.string[header.end() :]
            messages = [first.model_copy(update={"content": content}), *rest] if content or not rest else rest
        replies = fields.data.get("add_generation_prompt") and not fields.data.get("continue_final_message")
        return with_results_in_place(messages, leave_last_open=not replies)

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
    def template_variables(self) -> Json:
        variables: Json = {}
        if self.reasoning_effort is not None:
            variables = {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return variables | self.chat_template_kwargs

    @property
    def opens_reply(self) -> bool:
        return self.add_generation_prompt and not self.continue_final_message

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def bars_calls(self) -> bool:
        """Whether the prompt shows the tools although `tool_choice` is "none", so that sampling must block calls.

        The tools stay in the prompt if the conversation already has tool calls. Earlier prompts then showed the tools,
        and removing them would cause a prefix cache miss.
        """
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
    def callable_functions(self) -> list[Function]:
        choice = self.tool_choice
        return [tool.function for tool in self.tools if isinstance(choice, str) or tool.function.name == choice.name]

    def with_thinking_switch_read(self, switch: str) -> "Conversation":
        """If the system message starts with the token `switch`, removes it and sets `enable_thinking` instead.

        Google's guide for Gemma tells users to turn thinking on that way.
        """
        first, *rest = self.messages
        text = (
            first.content.lstrip() if first.role in ("system", "developer") and isinstance(first.content, str) else ""
        )
        if not text.startswith(switch):
            return self
        messages = [first.model_copy(update={"content": text.removeprefix(switch)}), *rest]
        variables = {"enable_thinking": True} | self.template_variables
        return self.model_copy(update={"messages": messages, "chat_template_kwargs": variables})


class TranslatedConversation(Conversation):
    """A conversation converted from Anthropic's API or the Responses API.

    The number of messages is not limited here. The original request was already checked against MAX_MESSAGES, and
    conversion may split one message into many.
    """

    messages: list[Message] = Field(min_length=1)
