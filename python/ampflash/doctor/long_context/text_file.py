"""Reads the plain text that `ampflash doctor --text` names."""

import codecs
import re
from pathlib import Path

from ampflash.errors import StartupError

_MOST_BYTES = 2**24  # the rest of a longer file is ignored; this is far more than any context holds
_DOCUMENTS = {b"%PDF": "a PDF file", b"PK\x03\x04": "a Word, EPUB or ZIP file", b"{\\rtf": "an RTF file"}


def read_text_file(path: Path) -> str:
    """Reads UTF-8, or UTF-16 with a byte order mark, as PowerShell writes it. Refuses to guess other encodings."""

    def refusal(problem: str) -> StartupError:
        return StartupError(f"--text {path} {problem}. Save it as plain text in UTF-8.")

    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES)
    except OSError as error:
        raise StartupError(f"--text {path} cannot be read: {error.strerror}.") from None
    if kind := next((name for start, name in _DOCUMENTS.items() if data.startswith(start)), None):
        raise refusal(f"is {kind}")
    encoding = "UTF-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "UTF-8"
    try:
        # The _MOST_BYTES limit may cut the last character in two. An incremental decoder drops it and does not fail.
        text = codecs.getincrementaldecoder(encoding)().decode(data).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise refusal(f"is not valid {encoding} at byte {error.start:,}, so it may be in a legacy code page") from None
    if "\0" in text:
        raise refusal("holds zero bytes, so it is binary, UTF-32, or UTF-16 without a byte order mark")
    if not text.strip():
        raise StartupError(f"--text {path} is empty.")
    return re.sub("\r\n?", "\n", text)
