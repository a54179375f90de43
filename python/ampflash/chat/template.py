"""Renders a conversation through a model's Jinja template, in a sandbox, as transformers would."""

import json
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ampflash.chat.conversation import Conversation
from ampflash.chat.early_exits import add_early_exits
from ampflash.chat.escaping import Escaping
from ampflash.chat.messages import Message
from ampflash.chat.notes import warn_once
from ampflash.chat.segments import Segments
from ampflash.chat.thinking import nearest_efforts
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.files import read_text, user_path
from ampflash.checkpoints.source import ModelSource, TemplateFile
from ampflash.errors import RequestError, StartupError
from ampflash.schema import Json

_EFFORT = "reasoning_effort"


class ChatTemplate:
    def __init__(self, file: TemplateFile, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> None:
        """`defaults` are template variables, which a request may override."""
        if not file.text.strip():
            raise StartupError(
                f"The chat template in {file.source} is empty. Restore it, or pass another --chat-template."
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            tree = environment.parse(file.text)
            add_early_exits(tree)
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template in {file.source} has a mistake on line {error.lineno}: {error.message}"
            ) from None
        self._named_tokens: Json = tokenizer.named_tokens
        self._defaults = {**tokenizer.named_tokens, **defaults}
        self._escaping = Escaping(tokenizer.special_spellings)

    def write(self, conversation: Conversation) -> Segments:
        messages = [_as_variable(message) for message in conversation.messages]
        # With `continue_final_message`, the prompt must stop before the last message's end-of-turn tokens. So append a
        # random string to that message, and cut the rendered prompt where the string appears.
        mark = secrets.token_hex(16)
        if conversation.continue_final_message:
            last = messages[-1]
            last["content"] += mark if isinstance(last["content"], str) else [{"type": "text", "text": mark}]
        tools = [tool.model_dump(exclude_none=True) for tool in conversation.tools]
        variables = conversation.template_variables | {
            "messages": messages,
            "tools": tools if conversation.shows_tools else None,
            "add_generation_prompt": conversation.opens_reply,
        }
        text = self._render(self._with_known_effort(self._defaults | self._escaping.escaped(variables)))
        if conversation.continue_final_message and mark not in text:
            raise RequestError("The chat template drops the text of the last message.", "continue_final_message")
        return self._escaping.segments(text.partition(mark)[0])

    def _render(self, variables: Json) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # a template can raise anything on input that it did not expect
            raise RequestError(f"The chat template cannot render this conversation: {error}", "messages") from None

    def _trial(self, messages: list[Json], variables: Json | None = None) -> str | None:
        """Renders a sample conversation, bypassing any subclass's `_render`. None if the template raises."""
        sample = {"messages": messages, "tools": None, "add_generation_prompt": True}
        try:
            return ChatTemplate._render(self, (variables or self._named_tokens) | sample)
        except RequestError:
            return None

    def _with_known_effort(self, variables: Json) -> Json:
        """If the template raises on the reasoning effort, as Qwen3.8's does on "high", uses the nearest that works."""
        if _EFFORT not in variables:
            return variables
        asked, default = variables[_EFFORT], self._defaults.get(_EFFORT)
        others = {name: value for name, value in variables.items() if name != _EFFORT}
        efforts = [asked, *nearest_efforts(asked), *nearest_efforts(default)]
        for choice in [*({_EFFORT: effort} for effort in efforts), {}]:
            if self._trial([{"role": "user", "content": "?"}], others | choice) is not None:
                if choice != {_EFFORT: asked}:
                    used = choice.get(_EFFORT, "its default")
                    warn_once(f"The chat template has no reasoning effort {asked!r:.40}, so {used} is used.")
                return others | choice
        return variables


def _as_variable(message: Message) -> Json:
    variable = message.model_dump(exclude_none=True, include={"role", "content", "name", "reasoning", "tool_call_id"})
    if not isinstance(message.content, str):
        variable["content"] = [part.model_dump(include={"type", part.type}) for part in message.content]
    if message.role == "developer":  # few templates know this role, OpenAI's newer name for "system"
        variable["role"] = "system"
    if message.reasoning is not None:
        variable["reasoning_content"] = message.reasoning
    if message.tool_calls:
        calls = message.tool_calls
        variable["tool_calls"] = [{"type": "function", **call.model_dump(exclude_none=True)} for call in calls]
    return variable


def find_template(source: ModelSource, override: str | None) -> TemplateFile | None:
    """Returns the model's chat template, or the one that `override` (--chat-template) gives as a path or as text."""
    if override is not None:
        if "{{" in override or "{%" in override:
            return TemplateFile(override, "--chat-template")
        return TemplateFile(read_text(user_path(override)), override)
    return source.chat_template()


class _GenerationTag(Extension):
    """Accepts transformers' `{% generation %}` tag and just renders its body. The tag only matters in training."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, whose HTML escapes and sorted keys differ from what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
