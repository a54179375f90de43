"""Reads a text file as editors and shells save it: in several encodings, with any line ending."""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from ampflash.errors import StartupError

_MOST_BYTES = 2**24  # far more than any context holds
# Byte order marks. UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "UTF-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "UTF-16",
}
_DOCUMENTS = {b"%PDF": "a PDF file", b"PK\x03\x04": "a Word, EPUB or ZIP file", b"{\\rtf": "an RTF file"}
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")
_LINE_END = re.compile("\r\n?")


class TextFile(NamedTuple):
    text: str
    encoding: str


def read_text_file(path: Path) -> TextFile:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES)
    except OSError as error:
        raise StartupError(f"--text {path} cannot be read: {error.strerror}.") from None
    kind = next((name for start, name in _DOCUMENTS.items() if data.startswith(start)), None)
    encoding = _encoding(data)
    text = data.decode(encoding, errors="replace").removeprefix("\ufeff")
    # Real Windows-1252 text is mostly ASCII. If this text is not, it is in some other encoding.
    is_foreign = encoding == "Windows-1252" and 3 * _beyond_ascii(text) > len(text)
    if kind or is_foreign or len(_CONTROL.findall(text)) > len(text) / 100:
        problem = f"is {kind}" if kind else "is not text in UTF-8, UTF-16 or Windows-1252"
        raise StartupError(f"--text {path} {problem}. Save it as plain text in UTF-8.")
    if not text.strip():
        raise StartupError(f"--text {path} is empty.")
    return TextFile(_LINE_END.sub("\n", text), encoding)


def _encoding(data: bytes) -> str:
    if marked := next((name for marks, name in _MARKS.items() if data.startswith(marks)), None):
        return marked
    # Tolerate some invalid bytes in UTF-8, as long as most non-ASCII characters are valid.
    as_utf8 = data.decode(errors="replace")
    return "UTF-8" if 2 * as_utf8.count("\ufffd") <= _beyond_ascii(as_utf8) else "Windows-1252"


def _beyond_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", errors="ignore"))
