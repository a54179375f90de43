"""Renders a conversation through a model's Jinja template, in a sandbox, as transformers would."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ampflash.chat.early_exits import add_early_exits
from ampflash.checkpoints.files import read_text, user_path
from ampflash.checkpoints.folder import ModelFolder
from ampflash.errors import RequestError, StartupError
from ampflash.schema import Json


class ChatTemplate:
    def __init__(self, text: str, source: str, variables: Mapping[str, Any]) -> None:
        """`variables` are the defaults of every rendering."""
        if not text.strip():
            raise StartupError(f"The chat template in {source} is empty. Restore it, or pass another --chat-template.")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            tree = environment.parse(text)
            add_early_exits(tree)
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template in {source} has a mistake on line {error.lineno}: {error.message}"
            ) from None
        self.text = text
        self._variables = dict(variables)

    def render(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Json] = (),
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        conversation = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render({**self._variables, **(variables or {}), **conversation})
        except Exception as error:  # a template is a program, and fails in any way on input it did not expect
            raise RequestError(f"The chat template cannot render this conversation: {error}", "messages") from None


def load_template(folder: ModelFolder, override: str | None, variables: Mapping[str, Any]) -> ChatTemplate | None:
    """`override` is a file, or the template itself."""
    if override is not None:
        if "{{" in override or "{%" in override:
            return ChatTemplate(override, "--chat-template", variables)
        return ChatTemplate(read_text(user_path(override)), override, variables)
    if folder.has(file := "chat_template.jinja"):
        return ChatTemplate(read_text(folder.path / file), folder.describe(file), variables)
    for file in ("tokenizer_config.json", "chat_template.json"):
        text = folder.optional_json(file).get("chat_template")
        if isinstance(text, list):  # several, by name
            named = {entry.get("name"): entry.get("template") for entry in text if isinstance(entry, dict)}
            text = named.get("default")
        if isinstance(text, str):
            return ChatTemplate(text, folder.describe(file), variables)
    return None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
