"""Plain-text stand-ins for request content that a prompt cannot express, such as unknown content types."""

import json
import logging
from functools import lru_cache

from ampflash.schema import Json

logger = logging.getLogger(__name__)

_BOOKKEEPING = {"id", "call_id", "tool_use_id", "status", "caller", "execution"}
# Fields that are not shown to the model: `type`, which is printed separately, and other providers' internal data.
_OPAQUE = {
    *("type", "cache_control", "citations", "signature", "fingerprint"),
    *("encrypted_content", "encrypted_index", "encrypted_stdout"),
}


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    """Logs each warning once, because an agent sends the same history and tools with every request."""
    logger.warning("%s", message)


def left_out(what: str, why: str = "this server cannot read it") -> str:
    warn_once(f"The model is shown a note in place of {what!r:.80}: {why}.")
    return f"[Left out: {what:.200}, as {why}.]"


def readable_fields(item: Json) -> Json:
    return {key: value for key, value in _given_fields(item).items() if key not in _BOOKKEEPING}


def described(item: Json) -> str:
    """Renders a content item of an unknown type as text, so that the model can still read it."""
    kind = f"{item.get('type')!s:.80}"
    return f"[{kind}] {as_text(_given_fields(item))}" if readable_fields(item) else left_out(kind)


def _given_fields(item: Json) -> Json:
    return {key: value for key, value in item.items() if key not in _OPAQUE and value not in (None, "", [], {})}


def as_text(value: object) -> str:
    """Like JSON, but with strings unescaped, since a model reads the result and nothing parses it."""
    if isinstance(value, dict):
        return "{" + ", ".join([f"{key}: {as_text(inner)}" for key, inner in value.items()]) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_text, value)) + "]"
    return f'"{value}"' if isinstance(value, str) else json.dumps(value, default=str)


def warn_of_hidden_tool(kind: object) -> None:
    warn_once(f"The model is not shown the tool of the type {kind!r:.80}, which only its provider's servers know.")
