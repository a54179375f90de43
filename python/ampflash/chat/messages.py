"""One message of a conversation, in OpenAI's shape."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from ampflash.chat.content import Content, Part, merged, read_content
from ampflash.chat.notes import as_text
from ampflash.schema import Json, Schema

MAX_CALLS = 512
MAX_NAME_LENGTH = 1024  # the most characters in a tool's name
# OpenAI's custom tools take free text. The model sees each as a function with one string parameter, which has this
# name.
CUSTOM_INPUT = "input"
_OTHER_ROLE_NAMES = {"function": "tool", "model": "assistant"}
_Id = Annotated[str, BeforeValidator(str)]


def _read_arguments(value: object) -> object:
    """Converts a past tool call's `arguments`, whatever their form, to a dict.

    Invalid JSON is accepted, because clients send back whatever the model wrote, even a call cut short by `max_tokens`.
    """
    for _ in range(2):  # some clients encode the arguments as JSON twice
        if isinstance(value, str):
            value = _parsed(value)
    return value if isinstance(value, dict) else {} if value is None else {"arguments": value}


def _parsed(text: str) -> object:
    """Parses JSON or a truncated JSON object. Any other text is returned unchanged."""
    try:
        return from_json(text.strip() or "{}", allow_inf_nan=False)
    except ValueError as error:
        if not str(error).startswith("EOF") or not text.lstrip().startswith("{"):
            return text
    return from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")


class CalledFunction(Schema):
    name: Annotated[str, BeforeValidator(lambda name: str(name)[:MAX_NAME_LENGTH])] = "unknown"
    arguments: Annotated[Json, BeforeValidator(_read_arguments)] = {}


class PastCall(Schema):
    id: _Id | None = None
    function: CalledFunction = CalledFunction()

    @model_validator(mode="before")
    @classmethod
    def _as_function(cls, call: Any) -> Any:
        match call:
            case {"function": dict()}:
                return call
            case {"custom": dict(custom)}:
                return call | {"function": custom | {"arguments": {CUSTOM_INPUT: custom.get("input")}}}
        return call | {"function": call} if isinstance(call, dict) else call


class NativeResult(Schema):
    """A tool result in Gemma's own form: an item of `tool_responses` in the assistant message that made the call."""

    name: str | None = None
    response: Any = None


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] = Field(default=[], max_length=MAX_CALLS)
    tool_call_id: _Id | None = None
    tool_responses: list[NativeResult] = Field(default=[], max_length=MAX_CALLS)
    # For a result that came from `tool_responses`: the result as a dict, which Gemma's prompt writes field by field.
    # `content` then holds the same result as text.
    result_fields: Json | None = None
    # For a tool result: the index of its call in the assistant message's `tool_calls`. history.py sets it.
    call_index: int = 0

    @model_validator(mode="before")
    @classmethod
    def _in_todays_shape(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        message, content = dict(message), message.get("content")
        if message.get("role") == "user" and "content" not in message:
            raise ValueError("a user message needs `content`")
        message["role"] = _OTHER_ROLE_NAMES.get(str(message.get("role")), message.get("role"))
        thought = message.get("reasoning") or message.get("reasoning_content") or None
        message["reasoning"] = thought if thought is None or isinstance(thought, str) else as_text(thought)
        if message.get("function_call") and not message.get("tool_calls"):
            message["tool_calls"] = [{"function": message["function_call"]}]
        if message.get("role") == "tool" and isinstance(content, dict | int | float):
            message["content"] = as_text(content)
        if message.get("is_error") is True:
            message["content"] = read_content(["The tool reported an error:", message.get("content")])
        if message.get("refusal"):
            message["content"] = read_content([content, message["refusal"]])
        return message

    @property
    def parts(self) -> list[Part]:
        return [Part.model_construct(type="text", text=self.content)] if isinstance(self.content, str) else self.content

    def with_parts(self, parts: list[Part], **changes: object) -> "Message":
        return self.model_copy(update={"content": merged(parts), **changes})
