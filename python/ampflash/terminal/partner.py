"""The interface to whatever answers in a terminal chat: a server, or a model in this process."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

Messages = Sequence[Mapping[str, str]]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A setting left at None takes the model's or the server's default."""

    temperature: float | None = None
    max_tokens: int | None = None
    thinking: bool | None = None

    @property
    def template_variables(self) -> dict[str, bool]:
        return {} if self.thinking is None else {"enable_thinking": self.thinking}


@dataclass(frozen=True, kw_only=True)
class Piece:
    text: str = ""
    reasoning: str = ""
    tokens: int = 0  # tokens in the reply so far; 0: not known
    cut_off: bool = False  # the length limit ended the reply


class Partner(Protocol):
    name: str

    def reply(self, messages: Messages, settings: Settings) -> Generator[Piece, None, None]:
        """Streams the reply to `messages`. Closing the generator stops it. Raises Error."""

    def close(self) -> None: ...
