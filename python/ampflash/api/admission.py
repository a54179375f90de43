"""The checks that a request must pass before it runs: origin, API key, body size, model name and room in the queue."""

import logging
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ampflash.api.errors import Refusal
from ampflash.api.origins import OriginPolicy
from ampflash.api.page import PAGE_FILES
from ampflash.schema import Json

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20
# The most JSON strings, lists and objects in a request body. A prompt that fits the context cannot need more.
MAX_BODY_PARTS = 2**20
# Finds lone surrogates in JSON text, to replace them by U+FFFD. JavaScript clients send them after cutting tool output
# in the middle of an emoji. Group 1 matches look-alikes that must be kept: an escaped backslash, or a whole surrogate
# pair.
_SURROGATE = re.compile(r"\\(?i:(\\|ud[89ab]\w\w\\ud[c-f]\w\w)|ud[89a-f]\w\w)")


class OriginCheck:
    """Middleware that rejects requests from other sites' web pages.

    CORS is not enough: the server would still run such a request, and the browser would only hide the response.
    """

    def __init__(self, app: ASGIApp, policy: OriginPolicy) -> None:
        self._app = app
        self._policy = policy
        self._last_refused = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The chat page's files load from any origin, so that the page can show why its API requests are refused.
        if (
            scope["type"] != "http"
            or scope["path"] in PAGE_FILES
            or self._policy.admits(headers := Headers(scope=scope))
        ):
            await self._app(scope, receive, send)
            return
        origin = headers["origin"]
        message = f"The page at {origin!r:.200} may not call this server. If it is yours, add it to --allowed-origins."
        # The browser hides this error from the page, so log it too, but not twice in a row for one origin.
        if origin != self._last_refused:
            self._last_refused = origin
            logger.warning(message)
        await Refusal(403, message).response(scope["path"])(scope, receive, send)


def check_key(request: Request, keys: Sequence[str]) -> str | None:
    """Returns the request's API key, which is one of `keys`, or None if the server requires no key."""
    if not keys:
        return None
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    for offer in (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
        # Starlette decodes headers as Latin-1, so encoding them that way gives back the bytes that were sent.
        matches = [secrets.compare_digest(offer.encode("latin-1"), key.encode()) for key in keys]
        if any(matches):
            return keys[matches.index(True)]
    raise Refusal(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


class ReplyLimit:
    """Caps the number of unfinished replies. It needs no lock, because only the event loop uses it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._counts: set[Callable[[], int]] = set()

    def check(self, replies: int) -> None:
        if (held := sum(count() for count in self._counts)) + replies > self._most:
            raise Refusal(429, f"{held} replies are running or queued, and the limit is {self._most}. Try again later.")

    @contextmanager
    def holding(self, unfinished: Callable[[], int]) -> Iterator[None]:
        """Counts a request's unfinished replies toward the limit during the `with` block.

        Raises Refusal on entry if they would exceed the limit.
        """
        self.check(unfinished())
        self._counts.add(unfinished)
        try:
            yield
        finally:
            self._counts.remove(unfinished)


async def read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"The request body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise Refusal(400, "The connection closed before the body was complete.") from None
    return bytes(body)


def parse_body(raw: bytes) -> Json:
    if _has_too_many_parts(raw):
        raise Refusal(413, f"The request body holds more than {MAX_BODY_PARTS:,} strings, lists and objects.")
    try:
        text = _SURROGATE.sub(lambda found: found[0] if found[1] else "\ufffd", raw.decode("utf-8-sig"))
        body = from_json(text, allow_inf_nan=False)  # raises ValueError beyond 200 levels of nesting
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it is nested more than 200 levels deep")
        raise Refusal(400, f"The request body cannot be read as UTF-8 JSON: {reason}.") from None
    if not isinstance(body, dict):
        raise Refusal(400, "The request body must be a JSON object.")
    return body


def _has_too_many_parts(raw: bytes) -> bool:
    """Whether unparsed JSON has more than MAX_BODY_PARTS strings, lists and objects.

    The parser holds the GIL, so parsing millions of lists would stall every stream for seconds.
    """
    if raw.count(b'"') // 2 + raw.count(b"[") + raw.count(b"{") <= MAX_BODY_PARTS:
        return False
    # The count above included brackets inside strings, so count again without those. Once escaped backslashes and
    # quotes are removed, splitting at quotes puts the strings at the odd indexes of `pieces`.
    pieces = raw.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_BODY_PARTS + 2)
    outside = b"".join(pieces[::2])
    return len(pieces) // 2 + outside.count(b"[") + outside.count(b"{") > MAX_BODY_PARTS


def served_name(body: Json, names: Sequence[str]) -> str:
    name = body.get("model") or names[0]
    if name not in names:
        raise Refusal(404, f"The model `{name!s:.200}` does not exist. This server has: {', '.join(names)}.", "model")
    return str(name)
