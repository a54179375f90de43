"""Rewrites the XML arguments of Qwen's tool calls as JSON while the model is still writing them."""

import json
import re

from ampflash.chat.conversation import Function
from ampflash.chat.formats.qwen3_xml.notation import NAME, any_start_of, exact_values, sole_reading
from ampflash.chat.formats.qwen3_xml.value_types import ParameterTypes

_FIRST_KEY = re.compile(rf"\s*<parameter=({NAME})>")
_NEXT_KEY = re.compile(rf"\n</parameter>\n<parameter=({NAME})>")
_NO_ARGUMENTS = re.compile(r"\s*</function>\s*")
_BEFORE_FIRST_KEY = re.compile(rf"\s*(<parameter={NAME}|</function>\s*|{any_start_of('<parameter=', '</function>')})")
_LIKE_AN_END = re.compile(r"(</function>(\s*</tool_call>)?|</parameter>\s*</tool_call>)\s*\Z")
_TAGS = ("<parameter=", "</parameter>", "</function>")
# Matches a tag, or the start of one at the end of the text, together with any line break and indent before it.
_POSSIBLE_END = re.compile(rf"(\n[ \t]*)?({'|'.join(_TAGS)}|({any_start_of(*_TAGS)})\Z)")


class XmlArguments:
    """An ArgumentReader for the text after `<function=NAME>`.

    A string value is streamed until one of `_TAGS` appears. If the text there matches `_NEXT_KEY`, streaming goes on
    with the next parameter. Otherwise the rest of the call is held back, and `close` parses it all at once.
    """

    def __init__(self, function: Function | None) -> None:
        self._types = ParameterTypes((function and function.parameters) or {})
        self._keys: list[str] = []
        self._text = ""  # the input since the latest parameter's opening tag
        self._plain = 0  # `_text[:_plain]` certainly belongs to that parameter's value
        self._sent = 0  # characters of that value already written to `_output`
        self._output: list[str] = []

    @property
    def is_broken(self) -> bool:
        return not self._keys and not _BEFORE_FIRST_KEY.fullmatch(self._text)

    def feed(self, text: str) -> None:
        self._text += text
        while key := self._next_key():
            self._begin_value(key[1])
            self._text, self._plain = self._text[key.end() :], 0
        if self._keys and (self._sent or self._types.of(self._keys[-1]).begins_string(self._plain_value)):
            self._write_string(self._plain_value)

    def feed_quote_token(self) -> None:
        self.feed('"')

    def quotes_marker(self, *, is_closer: bool) -> bool:
        if not self._keys or exact_values(self._keys[-1], self._text):
            return False
        # The text so far is not a well-formed call. The special token (marker) is part of the value in three cases:
        # - The marker is </tool_call>. That is not allowed to end a malformed call.
        # - The value contains "<function=", so any closing tags may belong to a call that the value quotes.
        # - The text does not end in closing tags such as </function>.
        return is_closer or "<function=" in self._text or not _LIKE_AN_END.search(self._text)

    def close(self) -> bool:
        if not self._keys:
            self._output.append("{}" if (whole := bool(_NO_ARGUMENTS.fullmatch(self._text))) else "")
            return whole
        if not (values := sole_reading(self._keys, self._text, self._types.declared)):
            return False
        for index, (key, value) in enumerate(values):
            if index:
                self._begin_value(key)
            self._end_value(value)
        self._output.append("}")
        return True

    def take(self) -> str:
        text, self._output = "".join(self._output), []
        return text

    @property
    def _plain_value(self) -> str:
        return self._text[: self._plain].removeprefix("\n")

    def _next_key(self) -> re.Match[str] | None:
        """If the next parameter's opening tag has arrived, ends the current value and returns the tag's match."""
        if not self._keys:
            return _FIRST_KEY.match(self._text)
        end = _POSSIBLE_END.search(self._text, self._plain)
        self._plain = end.start() if end else len(self._text)
        if key := _NEXT_KEY.match(self._text, self._plain):
            self._end_value(self._plain_value)
        return key

    def _begin_value(self, key: str) -> None:
        self._output.append(f"{', ' if self._keys else '{'}{json.dumps(key, ensure_ascii=False)}: ")
        self._keys.append(key)
        self._sent = 0

    def _write_string(self, value: str) -> None:
        if len(value) > self._sent:
            self._output.append(json.dumps(value[self._sent :], ensure_ascii=False)[bool(self._sent) : -1])
            self._sent = len(value)

    def _end_value(self, value: str) -> None:
        if self._sent:
            self._write_string(value)
        self._output.append('"' if self._sent else self._types.of(self._keys[-1]).to_json(value))
