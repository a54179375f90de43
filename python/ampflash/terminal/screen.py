"""Prints a terminal chat. Answers go to standard output, and all else to standard error, dimmed on a terminal."""

import os
import sys
from typing import Literal

from ampflash.terminal.plain_text import plain

_Kind = Literal["answer", "reasoning", "note"]


class Screen:
    def __init__(self) -> None:
        self._dims = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._kind: _Kind = "note"
        self._line_is_open = False

    def answer(self, text: str) -> None:
        if text and self._kind == "reasoning":
            self.note("")
        self._write("answer", text)

    def reasoning(self, text: str) -> None:
        self._write("reasoning", f"Reasoning: {text}" if text and self._kind != "reasoning" else text)

    def note(self, text: str) -> None:
        self._write("note", f"{text}\n")

    def end_line(self) -> None:
        if self._line_is_open:
            self._write(self._kind, "\n")

    def _write(self, kind: _Kind, text: str) -> None:
        if not (text := plain(text)):
            return
        if kind != self._kind:
            self.end_line()
        self._kind, self._line_is_open = kind, not text.endswith("\n")
        if kind == "answer":
            print(text, end="", flush=True)
        else:
            print(f"\x1b[2m{text}\x1b[0m" if self._dims else text, end="", file=sys.stderr, flush=True)
