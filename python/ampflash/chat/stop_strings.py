"""Cuts a stream of text at the first stop string, even one that spans several fragments."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, *, armed: bool = True) -> str:
        """Adds `text`, and returns what is safe to send. A suffix that may begin a stop string is held back.

        On a match, sets `found` and cuts the text there. If `armed` is false, no stop string matches in this call.
        """
        if not self._stops:
            return text
        earlier, text = len(self._held), self._held + text
        starts = ((text.find(stop, max(earlier - len(stop) + 1, 0)), stop) for stop in self._stops if armed)
        # The stop string that ends first wins, as if the text came letter by letter. On a tie, the longest wins.
        if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self.found = min(matches)
            self._held = ""
            return text[: end if self._keep_stop else start]
        cut = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """The index in `text` of its longest suffix that is a proper prefix of `stop`, or len(text) if there is none."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
