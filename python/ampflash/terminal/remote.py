"""A server with OpenAI's API, as a partner."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx
from pydantic import AliasChoices, AliasPath, Field, ValidationError

from ampflash.errors import Error
from ampflash.schema import Json, Schema
from ampflash.terminal.partner import Messages, Piece, Settings

_CONNECT_SECONDS = 10
_NO_PROXY = dict.fromkeys(("all://127.0.0.1", "all://localhost", "all://[::1]"))


class _Models(Schema):
    first: str = Field(validation_alias=AliasPath("data", 0, "id"))


class _Chunk(Schema):
    text: str | None = Field(default=None, validation_alias=AliasPath("choices", 0, "delta", "content"))
    reasoning: str | None = Field(
        default=None,
        validation_alias=AliasChoices(
            AliasPath("choices", 0, "delta", "reasoning"), AliasPath("choices", 0, "delta", "reasoning_content")
        ),
    )
    finish_reason: str | None = Field(default=None, validation_alias=AliasPath("choices", 0, "finish_reason"))
    tokens: int = Field(default=0, validation_alias=AliasPath("usage", "completion_tokens"))
    error: str | None = Field(default=None, validation_alias=AliasChoices(AliasPath("error", "message"), "error"))


_Body = TypeVar("_Body", bound=Schema)


class RemotePartner:
    def __init__(self, url: str, model_name: str | None, api_key: str | None) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise Error("The API key has characters that a header cannot hold. Check --api-key and VLLM_API_KEY.")
        address = _parse_url(url)
        self._server = f"The server at {address.copy_with(userinfo=b'')}"
        self._client = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),  # a long prompt may be read for minutes
            mounts=_NO_PROXY,
        )
        self.name = model_name or self._first_model()

    def reply(self, messages: Messages, settings: Settings) -> Generator[Piece, None, None]:
        wishes = {
            "temperature": settings.temperature,
            "max_tokens": settings.max_tokens,
            "chat_template_kwargs": settings.template_variables or None,
        }
        body = {"model": self.name, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        body |= {name: value for name, value in wishes.items() if value is not None}
        with self._response("POST", "chat/completions", body) as response:
            for data in _event_data(response.iter_bytes()):
                if data == b"[DONE]":
                    return
                chunk = self._read(_Chunk, data)
                if chunk.error:
                    raise Error(chunk.error)
                cut_off = chunk.finish_reason == "length"
                yield Piece(
                    text=chunk.text or "", reasoning=chunk.reasoning or "", tokens=chunk.tokens, cut_off=cut_off
                )
        raise Error(f"{self._server} ended the reply early.")

    def close(self) -> None:
        self._client.close()

    def _first_model(self) -> str:
        with self._response("GET", "models") as response:
            return self._read(_Models, response.read()).first

    @contextmanager
    def _response(self, method: str, path: str, body: Json | None = None) -> Iterator[httpx.Response]:
        try:
            with self._client.stream(method, path, json=body) as response:
                if not response.is_success:
                    raise Error(self._refusal(response))
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Error(
                f"{self._server} cannot be reached ({error}). Start `ampflash serve`, pass its --url, or name a model "
                "to load here."
            ) from None
        except httpx.HTTPError as error:
            raise Error(f"{self._server} broke off ({error}).") from None

    def _refusal(self, response: httpx.Response) -> str:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            return f"{self._server} needs its API key. Pass --api-key, or set VLLM_API_KEY."
        try:
            reason = _Chunk.model_validate_json(response.read()).error
        except ValidationError:
            reason = None
        return f"{self._server} answered with status {response.status_code}. {reason or 'Check --url.'}"

    def _read(self, kind: type[_Body], data: bytes) -> _Body:
        try:
            return kind.model_validate_json(data)
        except ValidationError:
            raise Error(f"{self._server} does not speak OpenAI's API: it sent {data[:80]!r}. Check --url.") from None


def _parse_url(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except (httpx.InvalidURL, UnicodeError):
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or not 0 <= (address.port or 0) < 2**16:
        raise Error("--url must be an address such as http://127.0.0.1:8000/v1.")
    return address.copy_with(path="/v1") if address.path == "/" else address


def _event_data(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """httpx's own lines also end at U+2028 and the like, which a reply may hold."""
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))
