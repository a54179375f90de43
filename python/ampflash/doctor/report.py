"""Prints findings as plain text that can be pasted in public."""

import os
import re
import shutil
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from ampflash.doctor.findings import Finding, Status
from ampflash.terminal.plain_text import plain

_WIDTH = 118
_ERASE_LINE = "\r\x1b[K"
_LOG_SECONDS = 60
_SECRET_VARIABLE = re.compile("TOKEN|KEY|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST_SECRET = 8  # a shorter value is likely a switch or a count, and masking it would garble the report


class _ProgressLine:
    """A line on stderr that is redrawn in place. If stderr is not a terminal, a new line is printed once a minute."""

    def __init__(self) -> None:
        self._is_drawn = False
        self._logged_at = time.monotonic()

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            self._is_drawn = True
            # Cut the text to the terminal's width, since a line that wraps cannot be redrawn.
            print(_ERASE_LINE + text[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        """Erases the line. A later `show` draws it again."""
        if self._is_drawn:
            self._is_drawn = False
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


def print_report(findings: Iterable[Finding]) -> bool:
    """Prints each finding as it arrives. Returns True if no check failed."""
    counts: Counter[Status] = Counter()
    with closing(_ProgressLine()) as progress:
        for finding in findings:
            if finding.status == Status.PROGRESS:
                progress.show(finding.text)
                continue
            progress.close()
            counts[finding.status] += 1
            label = f"{finding.status.value:<6}{finding.subject:<13}"
            indent = " " * len(label)
            wrapper = textwrap.TextWrapper(_WIDTH, label, indent, break_long_words=False, break_on_hyphens=False)
            print(wrapper.fill(plain(without_private_parts(finding.text))), flush=True)
    print(f"\n{counts[Status.OK]} ok, {counts[Status.WARNING]} to note, {counts[Status.FAILED]} failed.")
    return not counts[Status.FAILED]


def without_private_parts(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    text = re.sub(r"\bhf_[A-Za-z0-9]{20,}", "***", text)
    text = re.sub(r"(?<=://)[^/\s]+@", "***@", text)
    text = re.sub(r"(://[^\s?]+\?)\S+", r"\1***", text)  # mask a URL's query, which may hold a signature
    if home := str(Path(os.path.expanduser("~"))).rstrip("/"):  # noqa: PTH111 (Path's raises where there is none)
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w-])", "~", text)
    return re.sub(r"(?<![\w.-])/(?:home|mnt/\w/Users)/[^/\s]+", "~", text)
