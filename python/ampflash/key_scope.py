"""Tracks which API key the current request used. Every cache of request content must be separate for each API key.

Otherwise one user could learn another's prompts from cache hits, through `cached_tokens` or timing.
"""

import hashlib
import json
from contextvars import ContextVar

# The current request's key. It is None on a server without keys, and in `ampflash.LLM`.
API_KEY: ContextVar[str | None] = ContextVar("api_key", default=None)


def scoped_salt(salt: str) -> str:
    """Combines a request's `cache_salt` with its API key, so that clients of different keys never share a prefix.

    They are hashed, because the disk cache stores the result and must not reveal the key.
    """
    key = API_KEY.get()
    return salt if key is None else hashlib.sha256(json.dumps([key, salt]).encode()).hexdigest()
