"""Decides which web pages may call the server, from the `Origin` header that only browsers send."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from ampflash.api.options import ServerOptions

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


class Origin(NamedTuple):
    scheme: str
    host: str
    port: str | None


def parse_origin(text: str) -> Origin | None:
    """Parses an origin, tolerating capitals, an explicit default port and a final slash. None if it is invalid."""
    if match := _ORIGIN.fullmatch(text.strip().lower()):
        scheme, host, port = match.groups()
        return Origin(scheme, host.strip("[]"), port or _DEFAULT_PORTS.get(scheme))
    return None


class OriginPolicy:
    """Allows requests from the server's own page, from pages on localhost, and from --allowed-origins."""

    def __init__(self, options: ServerOptions) -> None:
        self._listed = {parse_origin(text) or text for text in options.allowed_origins}
        machine = socket.gethostname().lower()
        short_name = machine.partition(".")[0]
        self._own_names = {options.host.lower(), machine, short_name, f"{short_name}.local"}

    def admits(self, headers: Mapping[str, str]) -> bool:
        if (text := headers.get("origin")) is None or "*" in self._listed:
            return True
        # An origin that does not parse is allowed only if it is listed verbatim. One such origin is `null`, which any
        # site can send from a sandboxed frame.
        if (origin := parse_origin(text)) is None:
            return text in self._listed
        return origin in self._listed or _is_loopback(origin.host) or self._is_own_page(origin, headers)

    def _is_own_page(self, origin: Origin, headers: Mapping[str, str]) -> bool:
        # With HTTPS, a proxy may have rewritten `Host`, so use the browser's Sec-Fetch-Site header instead. No page can
        # forge that header, and the TLS certificate rules out the DNS rebinding that is described below.
        if origin.scheme == "https":
            return headers.get("sec-fetch-site") == "same-origin"
        # A hostile site can make its domain resolve to this server (DNS rebinding), and its origin then matches `Host`.
        # So the origin's host must also be one of this machine's names, or an IP address.
        is_ours = origin.host in self._own_names or _address(origin.host) is not None
        return is_ours and origin == parse_origin(f"http://{headers.get('host', '')}")


def _is_loopback(host: str) -> bool:
    """Whether `host` is a loopback address or localhost.

    The name is not resolved, since any site can make its own name resolve to 127.0.0.1.
    """
    address = _address(host)
    return address.is_loopback if address else host.rpartition(".")[2] == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
