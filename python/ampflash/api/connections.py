"""Accepts connections within the process's limit on open files.

asyncio's own server would keep accepting until no file descriptor is left. Requests would then fail, and each failed
accept would log an error.
"""

import asyncio
import logging
import resource
import socket
import ssl
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ampflash.api.tls import Tls

logger = logging.getLogger(__name__)

_SPARE_FILES = 64  # descriptors kept free for imports, image downloads and responses' temporary files
_RETRY_SECONDS = 0.05
_HANDSHAKE_SECONDS = 10.0
_SILENT_SECONDS = 2.0  # when descriptors are short, a connection that sends no request for this long is closed


class Connections:
    def __init__(self, established: Collection[Any]) -> None:
        """`established` is uvicorn's set of open connections, one protocol object for each."""
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))  # raise the soft limit, often 1,024, to the hard one
        self._most = max(files - len(list(Path("/proc/self/fd").iterdir())) - _SPARE_FILES, 8)
        self._established = established
        self._opening: set[asyncio.Task[None]] = set()
        self._silent_since: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
        self._warned = False

    def crowded(self) -> bool:
        """Whether the server is so short of file descriptors that it must refuse new requests.

        That is so when over 7/8 of the allowed connections are open, even after closing idle ones. The last eighth is
        reserved for answering /health and for sending 429s.
        """
        crowded = self._is_nearly_full() and not self._close_idle()
        if crowded and not self._warned:
            self._warned = True
            logger.warning("Requests are being refused for want of open files. Raise the hard limit (`ulimit -Hn`).")
        return crowded

    async def accept(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: Tls) -> None:
        """Accepts connections until cancelled. While no descriptor is free, clients wait in the kernel's backlog."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            if len(self._established) + len(self._opening) >= self._most:
                self._close_idle()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:  # the client has left, or even the spare descriptors are in use
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            opening = asyncio.create_task(_establish(connection, protocol, tls.context()))
            self._opening.add(opening)
            opening.add_done_callback(self._opening.discard)

    def _is_nearly_full(self, closing: int = 0) -> bool:
        return len(self._established) - closing > self._most - self._most // 8

    def _close_idle(self) -> bool:
        """Closes idle connections. Returns whether at most 7/8 of the allowed connections then remain."""
        now, closing = time.monotonic(), 0
        for connection in list(self._established):
            if connection.cycle is None:
                idle = now - self._silent_since.setdefault(connection, now) > _SILENT_SECONDS
            else:
                idle = connection.cycle.response_complete
            if idle:
                connection.shutdown()
                closing += 1
        return not self._is_nearly_full(closing)


async def _establish(
    connection: socket.socket, protocol: Callable[[], asyncio.Protocol], context: ssl.SSLContext | None
) -> None:
    timeout = _HANDSHAKE_SECONDS if context else None
    with suppress(OSError):  # the TLS handshake failed; the client gets its own error, so nothing is logged
        await asyncio.get_running_loop().connect_accepted_socket(
            protocol, connection, ssl=context, ssl_handshake_timeout=timeout
        )
