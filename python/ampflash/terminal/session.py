"""One conversation in the terminal."""

import signal
import sys
import time
from contextlib import closing, suppress

from ampflash.errors import ContextOverflowError, EngineError, Error, RequestError
from ampflash.terminal.partner import Partner, Settings
from ampflash.terminal.screen import Screen

_KEYS = "Ctrl-C stops a reply, Ctrl-D or /exit leaves, and /clear starts anew. End a line with \\ to write another."


class Session:
    def __init__(self, partner: Partner, settings: Settings, system_prompt: str | None) -> None:
        self._partner, self._settings = partner, settings
        self._opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._messages = list(self._opening)
        self._screen = Screen()

    def ask(self, question: str) -> str:
        """Prints the reply to `question`, and returns a line that reports its speed.

        If the reply is interrupted, the part received so far stays in the conversation.
        """
        messages = [*self._messages, {"role": "user", "content": question}]
        answer, tokens, cut_off, began = "", 0, False, 0.0
        try:
            with closing(self._partner.reply(messages, self._settings)) as pieces:
                for piece in pieces:
                    began = began or (time.monotonic() if piece.text or piece.reasoning else 0.0)
                    answer, tokens, cut_off = answer + piece.text, piece.tokens or tokens, cut_off or piece.cut_off
                    self._screen.reasoning(piece.reasoning)
                    self._screen.answer(piece.text)
        finally:
            self._screen.end_line()
            if answer:
                self._messages = [*messages, {"role": "assistant", "content": answer}]
        if cut_off:
            self._screen.note("Cut off at the length limit.")
        return f"{tokens} tokens, {(tokens - 1) / (time.monotonic() - began):.1f} a second" if tokens and began else ""

    def converse(self) -> None:
        """Chats until the user leaves. Raises EngineError if a local engine fails."""
        with suppress(ImportError):  # not every Python is built with readline
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
        # `note` is printed at the start of the next iteration, inside its `try`, so a Ctrl-C while printing is caught.
        note = f"Talking to {self._partner.name}.\n{_KEYS}"
        ending = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            while True:
                try:
                    if note:
                        self._screen.note(note)
                    note = self._take_turn(_read_message())
                except KeyboardInterrupt:
                    note = "\nStopped. Ctrl-D leaves."
                except EngineError:
                    raise
                except Error as error:
                    overflowed = isinstance(error, RequestError) and error.param == ContextOverflowError.PARAM
                    note = f"error: {error}" + (" /clear starts anew." if overflowed else "")
        except EOFError:
            self._screen.note("")
        finally:
            signal.signal(signal.SIGINT, ending)

    def _take_turn(self, message: str) -> str:
        match message.strip():
            case "":
                return ""
            case "/exit" | "/quit":
                raise EOFError
            case "/help":
                return _KEYS
            case "/clear":
                self._messages = list(self._opening)
                return "A new conversation."
        return self.ask(message)


def _read_message() -> str:
    prompts = ("\n> ", "  ") if sys.stdout.isatty() else ("", "")
    message = input(prompts[0])
    while message.endswith("\\"):
        message = f"{message[:-1]}\n{input(prompts[1])}"
    return message
