"""The flags with which `chat` and `connect` name a running server."""

import os
from argparse import _ActionsContainer
from collections.abc import Mapping
from typing import Any, NamedTuple

from ampflash.api.options import ServerOptions
from ampflash.cli import values
from ampflash.cli.client_settings import KEY_VARIABLE

_URL = f"http://{ServerOptions.host}:{ServerOptions.port}/v1"


class Remote(NamedTuple):
    url: str
    api_key: str | None
    model_name: str | None


def add_remote_flags(section: _ActionsContainer) -> None:
    section.add_argument("--url", help=f"as the client reaches the server (default {_URL})")
    section.add_argument("--model-name", type=values.message, metavar="NAME", help="default: the server's first")
    section.add_argument("--api-key", metavar="KEY", help=f"default: ${KEY_VARIABLE}")


def remote_of(given: Mapping[str, Any]) -> Remote:
    return Remote(given.get("url", _URL), given.get("api_key") or os.environ.get(KEY_VARIABLE), given.get("model_name"))
