"""An HTTP client for a running server. Each failure becomes one message that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import httpx
from pydantic import AliasChoices, AliasPath, Field, ValidationError

from ampflash.errors import Error, RequestError
from ampflash.schema import Json, Schema

_CONNECT_SECONDS = 10
_NO_PROXY = dict.fromkeys(("all://127.0.0.1", "all://localhost", "all://[::1]"))

_Body = TypeVar("_Body", bound=Schema)


class Answer(Schema):
    error: str | None = Field(default=None, validation_alias=AliasChoices(AliasPath("error", "message"), "error"))
    param: str | None = Field(default=None, validation_alias=AliasPath("error", "param"))


class Connection:
    def __init__(self, url: str, api_key: str | None) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise Error("The API key has characters that a header cannot hold. Check --api-key and VLLM_API_KEY.")
        self.url = _parse_url(url)
        self.name = f"The server at {self.url.copy_with(userinfo=b'')}"
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = httpx.Client(base_url=self.url, headers=headers, mounts=_NO_PROXY)

    def get(self, path: str, kind: type[_Body]) -> _Body:
        with self._response("GET", path, None, read_seconds=_CONNECT_SECONDS) as response:
            return self.read(kind, response.read())

    @contextmanager
    def post(self, path: str, body: Json) -> Iterator[httpx.Response]:
        # No read time-out, because the server may send nothing for minutes while it prefills a long prompt.
        with self._response("POST", path, body, read_seconds=None) as response:
            yield response

    def read(self, kind: type[_Body], data: bytes) -> _Body:
        try:
            return kind.model_validate_json(data)
        except ValidationError:
            raise Error(f"{self.name} does not speak OpenAI's API: it sent {data[:80]!r}. Check --url.") from None

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _response(
        self, method: str, path: str, body: Json | None, *, read_seconds: float | None
    ) -> Iterator[httpx.Response]:
        timeout = httpx.Timeout(read_seconds, connect=_CONNECT_SECONDS)
        response = None
        try:
            with self._client.stream(method, path, json=body, timeout=timeout) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Error(f"{self.name} cannot be reached ({error}). {_advice_on(error)}") from None
        except httpx.HTTPError as error:
            # A server that expects TLS hangs up on plain HTTP without an answer.
            may_expect_tls = response is None and self.url.scheme == "http"
            advice = " If it was started with --ssl-certfile, --url must start with https://." if may_expect_tls else ""
            raise Error(f"{self.name} broke off ({error}).{advice}") from None

    def _refusal(self, response: httpx.Response) -> Error:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            return Error(f"{self.name} needs its API key. Pass --api-key, or set VLLM_API_KEY.")
        try:
            answer = Answer.model_validate_json(response.read())
        except ValidationError:
            answer = Answer()
        reason = answer.error or "Check --url."
        return RequestError(f"{self.name} answered with status {response.status_code}. {reason}", answer.param)


def _advice_on(error: httpx.HTTPError) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "Set SSL_CERT_FILE to its certificate's file, and use one of that certificate's host names in --url."
    if "[SSL" in str(error):
        return "If it was started without --ssl-certfile, --url must start with http://."
    return "Start `ampflash serve` and let it load, or pass its --url."


def _parse_url(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host and 0 <= (address.port or 0) < 2**16:
            return address.copy_with(path="/v1") if address.path == "/" else address
    raise Error("--url must be an address such as http://127.0.0.1:8000/v1.")
