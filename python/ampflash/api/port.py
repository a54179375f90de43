"""The server's socket."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from ampflash.api.options import ServerOptions
from ampflash.errors import StartupError

# The kernel drops a connection whose client reads nothing for this long, which frees its buffered response.
UNREAD_SECONDS = 600


def claim_port(options: ServerOptions) -> socket.socket:
    """Binds the port before the model loads, so that a busy port is reported early. Does not listen yet."""
    with _explaining_failure(options):
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        # asyncio sets TCP_NODELAY on accepted connections only if the socket was created with an explicit IPPROTO_TCP.
        listener = socket.socket(family, proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
        listener.bind((options.host, options.port))
    return listener


def open_port(listener: socket.socket, options: ServerOptions, backlog: int) -> str:
    """Starts listening, and returns the server's URL."""
    # `listen` can still fail: SO_REUSEADDR lets another server take a port that is bound but not yet listening.
    with _explaining_failure(options):
        listener.listen(backlog)
    host = f"[{options.host}]" if ":" in options.host else options.host
    return f"{'https' if options.ssl_certfile else 'http'}://{host}:{listener.getsockname()[1]}"


@contextmanager
def _explaining_failure(options: ServerOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {options.port} is in use. Stop what holds it, or pass another --port.") from None
        raise StartupError(
            f"Cannot listen on {options.host}:{options.port} ({error}). Check --host and --port."
        ) from None
