"""The flags that fill ServerOptions."""

from argparse import SUPPRESS, ArgumentTypeError, BooleanOptionalAction

from ampflash.api.options import ServerOptions
from ampflash.api.origins import parse_origin
from ampflash.cli import values
from ampflash.cli.parser import Parser

_COMMON = ("host", "port", "served_model_name", "api_key")


def add_server_flags(parser: Parser) -> None:
    with parser.in_brief_only(_COMMON):
        _add(parser, "server")


def tolerate_server_flags(parser: Parser) -> None:
    """Accepts and ignores the server's flags, so that a `serve` command line also works with another command."""
    with parser.in_brief_only(()):
        _add(parser, "server (accepted, with no effect)")


def _add(parser: Parser, title: str) -> None:
    server = parser.add_argument_group(title).add_argument
    server("--host", help=f"0.0.0.0 lets other machines in (default: $AMPFLASH_HOST, or {ServerOptions.host})")
    server("--port", type=int, help=f"default {ServerOptions.port}")
    server("--served-model-name", nargs="+", metavar="NAME", help="what requests call the model (default: MODEL)")
    server("--api-key", nargs="+", metavar="KEY", help="required of requests (default: $VLLM_API_KEY)")
    server("--allowed-origins", type=_origins, metavar="JSON", help="other sites whose pages may call (default: none)")
    server("--allowed-methods", type=values.json_strings, help=SUPPRESS)
    server("--allowed-headers", type=values.json_strings, help=SUPPRESS)
    server("--allow-credentials", action=BooleanOptionalAction, help=SUPPRESS)
    server("--ssl-certfile", metavar="FILE", help="serve HTTPS with this TLS certificate")
    server("--ssl-keyfile", metavar="FILE", help="the TLS certificate's key, unless its file holds that too")
    server("--ssl-ca-certs", metavar="FILE", help="the authority that signs clients' TLS certificates")
    server("--ssl-cert-reqs", type=int, choices=(0, 1, 2), help="2: each client needs a TLS certificate")
    server("--ssl-ciphers", metavar="LIST", help="for TLS 1.2, in OpenSSL's syntax")
    server("--enable-ssl-refresh", action=BooleanOptionalAction, help="reload the TLS files when they change")
    server("--root-path", metavar="PATH", help="the prefix under which a proxy serves this server")
    server("--max-num-queued-reqs", type=values.count, metavar="N", help="running or waiting; more get a 429")
    server("--enable-force-include-usage", action=BooleanOptionalAction, help="usage in every streamed chunk")
    server("--return-tokens-as-token-ids", action=BooleanOptionalAction, help="name tokens by id in logprobs")
    server("--shutdown-timeout", type=float, metavar="SECONDS", help="that SIGTERM waits for running requests")
    server("--disable-log-stats", action="store_true", help="no status lines")
    server("--disable-uvicorn-access-log", action="store_true", help="no line for each request")
    server("--disable-access-log-for-endpoints", metavar="PATHS", help="no line for these, such as /health,/metrics")


def _origins(text: str) -> list[str]:
    origins = values.json_strings(text)
    for origin in origins:
        if origin not in ("*", "null", "file://") and parse_origin(origin) is None:
            raise ArgumentTypeError(
                f'{origin!r} is not an origin. Give a scheme, a host and any port, as in "https://chat.example.com" or '
                '"http://192.168.1.5:3000", or "*" for every page'
            )
    return origins
