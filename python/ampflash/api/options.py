"""The HTTP server's options."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: Sequence[str]
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: Sequence[str] = ()  # a request needs any one of these keys; if there are none, it needs no key
    # Origins of web pages that may call the server. Its own chat page and pages on localhost always may.
    allowed_origins: Sequence[str] = ()
    shutdown_timeout: float = 30.0
    disable_log_stats: bool = False
    disable_uvicorn_access_log: bool = False
