"""Gets the file behind an image's URL. The server fetches only from the hosts in --allowed-media-domains."""

import base64
import time
from collections.abc import Sequence
from urllib.parse import unquote

import httpx

from ampflash.cancellation import stop_if_abandoned
from ampflash.errors import RequestError

MOST_BYTES = 32 * 2**20
_MOST_REDIRECTS = 5
_SECONDS = 10


def read_url(url: str, allowed_hosts: Sequence[str]) -> bytes:
    try:
        return _read_data(url) if url[:5].lower() == "data:" else _download(url, allowed_hosts)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise RequestError(f"The image at {url!r:.200} could not be fetched: {error}") from None


def _read_data(url: str) -> bytes:
    header, _, data = url.partition(",")
    # Accept wrapped lines, missing padding and the URL-safe alphabet, as various encoders produce them.
    text = "".join(unquote(data).split()).rstrip("=")
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        pass
    raise RequestError("An image's data URL must be data:image/...;base64, followed by valid base64.")


def _download(url: str, allowed_hosts: Sequence[str]) -> bytes:
    deadline = time.monotonic() + _SECONDS
    # Parse with httpx, so that the host checked is the host contacted. Each redirect's host is checked too.
    place = httpx.URL(url)
    for _ in range(1 + _MOST_REDIRECTS):
        stop_if_abandoned()
        if place.scheme not in ("http", "https") or place.host not in {host.lower() for host in allowed_hosts}:
            raise RequestError(
                f"Images are not fetched from {str(place)!r:.200}. Send a data URL, or start the server with that "
                "host in --allowed-media-domains."
            )
        with httpx.stream("GET", place, timeout=_SECONDS, headers={"Accept-Encoding": "identity"}) as response:
            if response.next_request is None:
                return _read_body(response.raise_for_status(), deadline)
            place = response.next_request.url
    raise httpx.TooManyRedirects(f"it redirects more than {_MOST_REDIRECTS} times.")


def _read_body(response: httpx.Response, deadline: float) -> bytes:
    body = bytearray()
    for piece in response.iter_raw():
        body += piece
        if len(body) > MOST_BYTES or time.monotonic() > deadline:
            raise httpx.RequestError(f"it is over {MOST_BYTES // 2**20} MiB, or takes more than {_SECONDS} seconds.")
    return bytes(body)
