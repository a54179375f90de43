"""Rewrites a tool call's arguments as JSON while the model is still writing them."""

import json
import re
from dataclasses import dataclass

_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WHOLE_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_PARTIAL_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?")
_CLOSERS = {"{": "}", "[": "]"}
_QUOTE_TOKEN = "quote token"


@dataclass
class _Container:
    closer: str
    filled: bool = False
    key: str | None = None  # read, as JSON, and waiting for its value


class ArgumentWriter:
    """Reads what follows the arguments' opening brace, in JSON or in Gemma's notation.

    Gemma leaves keys bare, and puts strings, unescaped, between two quote tokens. The writer sets all punctuation
    itself, so that whatever the model writes, `take`'s pieces join to a JSON object once `close` has been called.
    """

    def __init__(self) -> None:
        self._open = [_Container("}")]
        self._output = ["{"]
        self._word = ""  # a bare key or value, or a quoted key
        self._quote: str | None = None  # what ends the string being read
        self._escape = ""

    @property
    def in_string(self) -> bool:
        return self._quote is not None

    def feed(self, text: str) -> None:
        for letter in text:
            if self._quote == _QUOTE_TOKEN:
                self._add_to_string(_escaped(letter))
            elif self._quote is not None:
                self._read_json_string(letter)
            elif self._open:
                self._read_structure(letter)

    def feed_quote_token(self) -> None:
        if self._quote == _QUOTE_TOKEN:
            self._end_string()
        elif self._quote is None and self._open:
            self._end_word()
            self._begin_string(_QUOTE_TOKEN)

    def close(self) -> None:
        if self.in_string:
            self._end_string()
        while self._open:
            self._read_structure("}")

    def take(self) -> str:
        text, self._output = "".join(self._output), []
        return text

    @property
    def _wants_key(self) -> bool:
        return self._open[-1].closer == "}" and self._open[-1].key is None

    def _read_structure(self, letter: str) -> None:
        if letter in ",}]" or (letter == ":" and self._wants_key):
            self._end_word()
            if letter in "}]":
                self._output.append(self._open.pop().closer)
            elif letter == ",":
                self._open[-1].key = None
        elif self._word:
            self._word += letter
        elif letter == '"':
            self._begin_string(letter)
        elif letter in _CLOSERS and not self._wants_key:
            self._begin_value(letter)
            self._open.append(_Container(_CLOSERS[letter]))
        elif not letter.isspace() and letter != ":":
            self._word = letter

    def _end_word(self) -> None:
        word, self._word = self._word.rstrip(), ""
        if word and self._wants_key:
            self._open[-1].key = f'"{_escaped(word)}"'
        elif word:
            self._begin_value(word if _SCALAR.fullmatch(word) else f'"{_escaped(word)}"')

    def _begin_value(self, text: str) -> None:
        container = self._open[-1]
        self._output.append((", " if container.filled else "") + (f"{container.key}: " if container.key else "") + text)
        container.filled, container.key = True, None

    def _begin_string(self, quote: str) -> None:
        self._quote = quote
        if self._wants_key:
            self._word = '"'
        else:
            self._begin_value('"')

    def _add_to_string(self, json_text: str) -> None:
        if self._word:
            self._word += json_text
        else:
            self._output.append(json_text)

    def _end_string(self) -> None:
        self._add_to_string(_escaped(self._escape) + '"')
        if self._word:
            self._open[-1].key = self._word
        self._word, self._quote, self._escape = "", None, ""

    def _read_json_string(self, letter: str) -> None:
        escape, self._escape = self._escape, ""
        if _WHOLE_ESCAPE.fullmatch(escape + letter):
            self._add_to_string(escape + letter)
        elif _PARTIAL_ESCAPE.fullmatch(escape + letter):
            self._escape = escape + letter
        elif escape:  # JSON has no such escape, so the backslash was meant literally
            self._add_to_string(_escaped(escape))
            self._read_json_string(letter)
        elif letter == '"':
            self._end_string()
        else:
            self._add_to_string(_escaped(letter))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
