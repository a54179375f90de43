"""Rewrites a tool call's arguments as JSON while the model is still writing them."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from ampflash.chat.conversation import Function
from ampflash.chat.json_schema import typed

_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WHOLE_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_PARTIAL_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?")
_CLOSERS = {"{": "}", "[": "]"}
_BLANKS = " \t\r\n"
_AFTER_VALUE = ",}]"

_State = Literal[
    "before key",
    "bare key",
    "before colon",
    "before value",
    "scalar",
    "JSON string",
    "token string",  # a string delimited by Gemma's special quote token
    "after quote token",  # unknown yet whether that token ended the string or began a nested quotation
    "quotation",
    "after value",
    "done",
    "broken",
]


@dataclass
class _Container:
    closer: str
    filled: bool = False
    keys: set[str] = field(default_factory=set)


class JsonArguments:
    """An ArgumentReader for JSON and for Gemma's notation.

    Gemma's notation has unquoted keys, and delimits strings with a special quote token. The input starts after the
    arguments' opening brace. Only `close` writes the closing brace, and only for well-formed input, so that malformed
    or truncated arguments never parse as JSON.
    """

    def __init__(self, tail: re.Pattern[str], functions: Collection[Function] = ()) -> None:
        """`tail` is the text allowed between the arguments' closing brace and the call's closing token."""
        self._tail = tail
        self._functions = functions
        self._repeats_key = False
        self._state: _State = "before key"
        self._open = [_Container("}")]
        self._output = ["{"]
        self._key: list[str] | None = None  # the key being read; written out only once its value begins
        self._in_key = False
        self._held: list[str] = []  # input whose meaning is not yet known, such as an unfinished scalar or escape
        self._string_is_empty = True

    @property
    def is_broken(self) -> bool:
        return self._state == "broken"

    def quotes_marker(self, *, is_closer: bool) -> bool:
        return not is_closer and self._state in ("token string", "JSON string", "quotation")

    def feed(self, text: str) -> None:
        for letter in text:
            self._read(letter)

    def feed_quote_token(self) -> None:
        match self._state:
            case "before key" | "before value":
                self._begin_string("token string")
            case "token string" if self._in_key:
                self._end_string()
            case "token string":
                self._state = "after quote token"
            case "quotation":
                self._end_quotation()
            case _:
                self._state = "broken"

    def close(self) -> bool:
        whole = self._state == "done" and not self._repeats_key and self._tail.fullmatch(self._take_held()) is not None
        self._output.append("}" if whole else "")
        return whole

    def take(self) -> str:
        text, self._output = "".join(self._output), []
        return text

    def _take_held(self) -> str:
        text, self._held = "".join(self._held), []
        return text

    def _read(self, letter: str) -> None:
        match self._state:
            case "token string":
                self._add_to_string(_escaped(letter))
            case "JSON string":
                self._read_json_string(letter)
            case "quotation" | "done":
                self._held.append(letter)
            case "after quote token":
                self._read_after_quote_token(letter)
            case "bare key":
                self._read_bare_key(letter)
            case "scalar":
                self._read_scalar(letter)
            case state if state != "broken" and letter not in _BLANKS:
                self._read_structure(letter)

    def _read_structure(self, letter: str) -> None:
        state, closer = self._state, self._open[-1].closer
        if letter == closer and state != "before colon" and self._key is None:
            self._open.pop()
            self._output.append(letter if self._open else "")
            self._state = "after value" if self._open else "done"
        elif (state, letter) == ("after value", ","):
            self._state = "before key" if closer == "}" else "before value"
        elif (state, letter) == ("before colon", ":"):
            self._state = "before value"
        elif state in ("after value", "before colon") or letter in _AFTER_VALUE:
            self._state = "broken"
        elif letter == '"':
            self._begin_string("JSON string")
        elif state == "before key":
            self._state = "bare key"
            self._read_bare_key(letter)
        elif letter in _CLOSERS:
            self._begin_value(letter)
            self._open.append(_Container(_CLOSERS[letter]))
            self._state = "before key" if letter == "{" else "before value"
        else:
            self._state, self._held = "scalar", [letter]

    def _read_bare_key(self, letter: str) -> None:
        if letter == ":" and self._held:
            self._key, self._state = [f'"{_escaped(self._take_held().rstrip(_BLANKS))}"'], "before value"
        elif letter in ":,{}[]\"'=":
            self._state = "broken"
        else:
            self._held.append(letter)

    def _read_scalar(self, letter: str) -> None:
        if letter not in _AFTER_VALUE:
            self._held.append(letter)
        elif _SCALAR.fullmatch(word := self._take_held().rstrip(_BLANKS)):
            self._begin_value(word)
            self._state = "after value"
            self._read_structure(letter)
        else:
            self._state = "broken"

    def _begin_value(self, text: str) -> None:
        container, key = self._open[-1], "".join(self._key or ())
        self._output += (", " if container.filled else "", f"{key}: " if key else "", text)
        self._repeats_key |= bool(key) and key in container.keys
        container.keys.add(key)
        container.filled, self._key = True, None

    def _begin_string(self, state: _State) -> None:
        self._in_key = self._state == "before key"
        self._state, self._string_is_empty = state, True
        if self._in_key:
            self._key = ['"']
        else:
            self._begin_value('"')

    def _add_to_string(self, json_text: str) -> None:
        (self._output if self._key is None else self._key).append(json_text)
        self._string_is_empty = False

    def _end_string(self) -> None:
        self._add_to_string('"')
        self._state = "before colon" if self._in_key else "after value"

    def _read_after_quote_token(self, letter: str) -> None:
        if letter in _AFTER_VALUE:
            self._held = []
            self._end_string()
            self._read_structure(letter)
            return
        self._held.append(letter)
        if letter not in _BLANKS:
            self._state = "quotation"

    def _end_quotation(self) -> None:
        """Handles the quote token that closes a quotation inside a string.

        Gemma delimits strings with a special token, and sometimes also uses it for inner quotes, as in `print("hi")`.
        The quoted text is kept in the string, between ordinary quotes. But if the two tokens could instead be the end
        of this string and the start of the next one, the arguments count as malformed.
        """
        text = self._take_held()
        word = text.strip(_BLANKS + ";")
        is_key = any(word in typed((each.parameters or {}).get("properties"), dict) for each in self._functions)
        could_be_next_value = self._open[-1].closer == "]" or word.endswith((":", "=")) or is_key
        if could_be_next_value or self._string_is_empty or not any(letter.isalnum() for letter in text):
            self._state = "broken"
        else:
            self._add_to_string(_escaped(f'"{text}"'))
            self._state = "token string"

    def _read_json_string(self, letter: str) -> None:
        escape = self._take_held()
        if _WHOLE_ESCAPE.fullmatch(escape + letter):
            self._add_to_string(escape + letter)
        elif _PARTIAL_ESCAPE.fullmatch(escape + letter):
            self._held = [escape + letter]
        elif escape:  # JSON has no such escape, so the backslash was meant literally
            self._add_to_string(_escaped(escape))
            self._read_json_string(letter)
        elif letter == '"':
            self._end_string()
        else:
            self._add_to_string(_escaped(letter))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
