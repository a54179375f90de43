"""Escapes control characters, so that text from a model or a server cannot send commands to the terminal."""

import re

# Matches C0 controls (other than tab and newline), DEL, C1 controls, and Unicode's bidirectional overrides and
# isolates.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """Drops carriage returns, and replaces the other control characters by their Python escape sequences.

    Each character is handled on its own, so this can be applied to a stream piece by piece.
    """
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))
