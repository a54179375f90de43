"""Keeps a terminal from obeying text that someone else wrote."""

import re

# C0 but for tab and newline, DEL and C1; then what reorders a line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """Controls are spelt out, as in Python. It goes by single characters, so a stream may be cut anywhere."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))
