"""Stops text from clients, such as a literal "<bos>", from becoming a special token in a rendered chat template."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from ampflash.chat.segments import Marker, Segments, any_of

# Matches an unclosed "<..." directly before a whole "<...>". Some templates delete switches such as <|think_off|> from
# a text, which would turn `<|im_<|think_off|>end|>` into a special token. So such text is escaped too.
_INTERRUPTED = re.compile(r"<[^<>\s]{0,64}(?=<[^<>\s]{1,64}>)")


class Escaping:
    """Tells a template's own special tokens apart from client text that spells one.

    Before rendering, `escaped` inserts a tag into each such spelling, so that it no longer matches. After rendering,
    `segments` splits at the remaining spellings and removes the tags. The tag is a random number, because Jinja filters
    such as `upper` and `tojson` leave digits unchanged.
    """

    def __init__(self, spellings: Sequence[str]) -> None:
        self._tag = str(10**30 + secrets.randbelow(10**30))
        self._spelling = re.compile(f"({any_of(spellings).pattern})")
        # A template may join two client texts that together spell a special token. So a text that ends with the start
        # of such a spelling is tagged too.
        starts = any_of({spelling[:length] for spelling in spellings for length in range(1, len(spelling))})
        self._start_at_end = re.compile(f"(?:{starts.pattern})\\Z")
        self._longest = max(map(len, spellings), default=0)

    def escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item) for item in value]
        if not isinstance(value, str):
            return value
        text = _INTERRUPTED.sub(lambda found: found[0] + self._tag, value)
        text = self._spelling.sub(lambda found: found[0][0] + self._tag + found[0][1:], text)
        end = len(text.rstrip())
        if self._start_at_end.search(text, max(end - self._longest, 0), end):
            return text[:end] + self._tag + text[end:]
        return text

    def segments(self, rendered: str) -> Segments:
        pieces = self._spelling.split(rendered)
        return [Marker(piece) if index % 2 else piece.replace(self._tag, "") for index, piece in enumerate(pieces)]
