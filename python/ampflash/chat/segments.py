"""A prompt before tokenization, as a list of strings that keeps special tokens apart from ordinary text."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby


class Marker(str):
    """Trusted prompt text: a spelling such as "<bos>" in it is encoded as that special token.

    In a plain `str`, the same spelling is encoded as ordinary text.
    """

    __slots__ = ()


Segments = Sequence[str]


def joined(segments: Segments) -> list[str]:
    """Joins adjacent plain strings, so that all text between two special tokens is tokenized as a whole."""
    result: list[str] = []
    for kind, group in groupby(filter(None, segments), key=type):
        run = list(group)
        result += run if kind is Marker else ["".join(run)]
    return result


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A regex that matches any of the spellings and prefers the longest, as tokenizers do."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def without_start(segments: Segments, *, keep: int) -> Segments:
    """Keeps only the prompt's last `keep` characters, and its first segment if that is a Marker, such as <bos>."""
    excess = sum(map(len, segments)) - keep
    if excess <= 0:
        return segments
    kept = []
    for index, segment in enumerate(segments):
        if excess < len(segment):
            kept.append(type(segment)(segment[max(excess, 0) :]))
        elif index == 0 and isinstance(segment, Marker):
            kept.append(segment)
        excess -= len(segment)
    return kept
