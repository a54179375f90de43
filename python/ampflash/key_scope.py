"""Tracks which API key the current request used. Every cache of request content must be separate for each API key.

Otherwise one user could learn another's prompts from cache hits, through `cached_tokens` or timing.
"""

from contextvars import ContextVar

# The index of the request's API key among the server's keys. None on a server without keys, and in `ampflash.LLM`.
KEY_NUMBER: ContextVar[int | None] = ContextVar("key_number", default=None)


def scoped_salt(salt: str) -> str:
    """Prefixes a prefix-cache salt with the API key's index, so that clients of different keys never share a salt."""
    number = KEY_NUMBER.get()
    return salt if number is None else f"{number}:{salt}"
