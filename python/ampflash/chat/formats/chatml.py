"""Makes a ChatML template, such as Qwen's, accept system messages in mid-conversation, or no user message."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from ampflash.chat.template import ChatTemplate
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.source import TemplateFile
from ampflash.schema import Json
from ampflash.specs import DecoderSpec


def own_writer(
    template: TemplateFile | None, _decoder: DecoderSpec, tokenizer: Tokenizer, defaults: Json
) -> ChatTemplate | None:
    return ChatMLTemplate(template, tokenizer, defaults) if template and "<|im_start|>" in template.text else None


class ChatMLTemplate(ChatTemplate):
    """Gives the template placeholder messages that it accepts, then replaces or removes them in the rendered text."""

    def __init__(self, file: TemplateFile, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> None:
        super().__init__(file, tokenizer, defaults)
        self._mark = secrets.token_hex(16)
        question, system = {"role": "user", "content": "?"}, {"role": "system", "content": self._mark}
        answer = {"role": "assistant", "content": "!"}
        # Qwen3.5's template raises on a system message after the first, and some of its variants skip that message.
        self._shows_late_system = self._mark in (self._trial([question, answer, system, question]) or "")
        self._needs_question = self._trial([system]) is None

    def _render(self, variables: Json) -> str:
        original: list[Json] = variables["messages"]
        messages = [self._as_shown(index, message) for index, message in enumerate(original)]
        if self._needs_question and not any(message["role"] == "user" for message in original):
            messages.insert(messages[0]["role"] == "system", {"role": "user", "content": self._mark})
        text = super()._render(variables | {"messages": messages})
        return re.sub(
            rf"(user\n)?<tool_response>{self._mark}(\d+)</tool_response>",
            lambda found: ("system\n" if found[1] else "") + original[int(found[2])]["content"].strip(),
            text.replace(f"<|im_start|>user\n{self._mark}<|im_end|>\n", ""),
        )

    def _as_shown(self, index: int, message: Json) -> Json:
        if self._shows_late_system or index == 0 or message["role"] != "system":
            return message
        # The template cannot show this system message, so pass a placeholder, which `_render` replaces. The placeholder
        # looks like a tool's result, because a plain user message would make the template drop all earlier reasoning,
        # and the prompt would then miss the prefix cache.
        return {"role": "user", "content": f"<tool_response>{self._mark}{index}</tool_response>"}
