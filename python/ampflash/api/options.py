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
    allowed_methods: Sequence[str] = ("*",)  # this and the next two fields set the CORS response headers
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0  # whether clients need a certificate: 0 no, 1 optional, 2 required
    ssl_ciphers: str | None = None
    enable_ssl_refresh: bool = False
    root_path: str = ""  # the path under which a proxy serves this server
    max_num_queued_reqs: int = 4096  # the most replies that may be running or waiting at once
    enable_force_include_usage: bool = False
    return_tokens_as_token_ids: bool = False
    shutdown_timeout: float = 30.0
    disable_log_stats: bool = False
    disable_uvicorn_access_log: bool = False
    disable_access_log_for_endpoints: str = ""  # paths, separated by commas
