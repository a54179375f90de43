"""Answers a terminal chat through a server with OpenAI's API."""

from collections.abc import Generator, Iterator

from pydantic import AliasChoices, AliasPath, Field

from ampflash.errors import Error
from ampflash.schema import Schema
from ampflash.terminal.connection import Answer, Connection
from ampflash.terminal.partner import Messages, Piece, Settings


class _Models(Schema):
    first: str = Field(validation_alias=AliasPath("data", 0, "id"))


class _Chunk(Answer):
    text: str | None = Field(default=None, validation_alias=AliasPath("choices", 0, "delta", "content"))
    reasoning: str | None = Field(
        default=None,
        validation_alias=AliasChoices(
            AliasPath("choices", 0, "delta", "reasoning"), AliasPath("choices", 0, "delta", "reasoning_content")
        ),
    )
    finish_reason: str | None = Field(default=None, validation_alias=AliasPath("choices", 0, "finish_reason"))
    tokens: int = Field(default=0, validation_alias=AliasPath("usage", "completion_tokens"))


class RemotePartner:
    def __init__(self, url: str, model_name: str | None, api_key: str | None) -> None:
        self._connection = Connection(url, api_key)
        self.name = model_name or self._connection.get("models", _Models).first

    def reply(self, messages: Messages, settings: Settings) -> Generator[Piece, None, None]:
        wishes = {
            "temperature": settings.temperature,
            "max_tokens": settings.max_tokens,
            "chat_template_kwargs": settings.template_variables or None,
        }
        body = {"model": self.name, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        body |= {name: value for name, value in wishes.items() if value is not None}
        with self._connection.post("chat/completions", body) as response:
            for data in _event_data(response.iter_bytes()):
                if data == b"[DONE]":
                    return
                chunk = self._connection.read(_Chunk, data)
                if chunk.error:
                    raise Error(chunk.error)
                cut_off = chunk.finish_reason == "length"
                yield Piece(
                    text=chunk.text or "", reasoning=chunk.reasoning or "", tokens=chunk.tokens, cut_off=cut_off
                )
        raise Error(f"{self._connection.name} ended the reply early.")

    def close(self) -> None:
        self._connection.close()


def _event_data(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields the data of each server-sent event.

    httpx's `iter_lines` would not do: it also splits lines at U+2028, which a reply's text may contain.
    """
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))
