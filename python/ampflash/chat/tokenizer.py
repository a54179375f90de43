"""A model's tokenizer, with the special tokens that its settings name."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import tokenizers

from ampflash.cancellation import stop_if_abandoned
from ampflash.chat.segments import Marker, Segments, any_of, joined
from ampflash.checkpoints.source import ModelSource
from ampflash.errors import RequestError, StartupError

# In byte-level BPE, a token's name has one letter for each byte. A printable byte is its own letter, and the other
# bytes, in order, get the letters from U+0100 up.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

# A long text is encoded in chunks, because one call to `tokenizers` takes 200 bytes of memory for each character and
# cannot be interrupted.
CHUNK_CHARACTERS = 2**16
_OVERLAP = 256  # characters of context on either side of a chunk boundary
_SEARCHED = 4096  # a chunk may grow by up to this many characters, so that it ends where a word ends
_WORD_END = re.compile(r"(?<=\w)\W")

# Both APIs of `tokenizers`, 0.x and 1.0, are supported, because 1.0 does not install on Python before 3.11.
_IS_1_0 = hasattr(tokenizers.Tokenizer, "compile")


class Piece(NamedTuple):
    """The bytes that one token adds to a text. They may be part of a character."""

    data: bytes
    special: bool

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Tokenizer:
    """Encodes and decodes text with Hugging Face's `tokenizers`. Thread-safe."""

    def __init__(self, source: ModelSource, *, needs_bos: bool) -> None:
        stored = source.tokenizer()
        try:
            self._parts: Any = tokenizers.Tokenizer.from_str(stored.definition)
            self._codec = _compiled(self._parts)
        except Exception as error:  # `tokenizers` raises plain Exception
            raise StartupError(f"{stored.origin} is not a tokenizer ({error}). Download it again.") from None
        settings = stored.settings
        names = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
        # bos_token, eos_token and the like, which chat templates refer to.
        self.named_tokens = {
            key: name for key, name in names.items() if key.endswith("_token") and isinstance(name, str)
        }
        self.eos = self.token_id(self.named_tokens.get("eos_token", ""))
        self.bos = self.token_id(self.named_tokens.get("bos_token", ""))
        self._needs_bos = needs_bos or settings.get("add_bos_token") is True
        self._pieces: dict[int, Piece] = {}
        added = self._codec.added_tokens if _IS_1_0 else self._codec.get_added_tokens_decoder()
        # Qwen's tokenizer does not flag markers such as <think> as special, so any added token in angle brackets is
        # treated as special here.
        self.special_spellings = [
            token.content for token in added.values() if token.special or re.fullmatch(r"<.+>", token.content)
        ]
        self._spelling = any_of(self.special_spellings)
        self._lead = _ids(self._codec, "a")
        self._lead_text = self.decode(self._lead)
        framed = self._codec.encode("a", add_special_tokens=True).ids
        start = framed.index(self._lead[0]) if self._lead else len(framed)
        self._frame: tuple[list[int], list[int]] = framed[:start], framed[start + len(self._lead) :]

    @cached_property
    def longest_token(self) -> int:
        """The longest token's length in characters. A text of n characters has at least n / longest_token tokens."""
        return max(map(len, self._codec.get_vocab()))

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._codec.token_to_id(token)
        return token_id

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Tokenizes text. The spelling of a special token, such as "<bos>", becomes that token."""
        return [token for chunk in self.chunks([Marker(text)], add_special_tokens) for token in chunk]

    def chunks(self, segments: Segments, add_special_tokens: bool = False) -> Iterator[list[int]]:
        """Yields a prompt's tokens in chunks, so that the caller can stop once there are too many."""
        chunks = (chunk for codec, text in self._runs(segments) for chunk in _chunks(codec, text))
        if not add_special_tokens:
            yield from chunks
            return
        first = self._frame[0] + next(chunks, [])
        # Gemma writes nonsense unless the prompt starts with exactly one <bos>. Both the text and the tokenizer may
        # supply one, or neither may, so drop a duplicate and add a missing one.
        if self.bos is not None and first[:2] == [self.bos] * 2:
            first = first[1:]
        yield [self.bos, *first] if self.bos is not None and self._needs_bos and first[:1] != [self.bos] else first
        yield from chunks
        yield self._frame[1]

    def _runs(self, segments: Segments) -> Iterable[tuple[Any, str]]:
        """Splits a prompt into (tokenizer, text) pairs to encode in order.

        A segment that is not a Marker may come from a client, so a "<bos>" in it must stay plain text. If it spells any
        special token, it is encoded alone by `_text_codec`. The other segments are concatenated, so that they are
        tokenized exactly as transformers would.
        """
        run: list[str] = []
        for segment in joined(segments):
            if isinstance(segment, Marker) or not self._spelling.search(segment):
                run.append(segment)
            else:
                yield self._codec, "".join(run)
                yield self._text_codec, segment
                run = []
        yield self._codec, "".join(run)

    @cached_property
    def _text_codec(self) -> Any:
        """A copy of the tokenizer without special tokens, which encodes their spellings as plain text."""
        bare: Any = tokenizers.Tokenizer(self._parts.model)
        for stage in ("normalizer", "pre_tokenizer", *(["piece_normalizer"] if _IS_1_0 else [])):
            setattr(bare, stage, getattr(self._parts, stage))
        return _compiled(bare)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._codec.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def piece(self, token_id: int) -> Piece:
        if token_id not in self._pieces:
            special = not self.decode([token_id], skip_special_tokens=True) and bool(self.decode([token_id]))
            self._pieces[token_id] = Piece(self._bytes([token_id])[0], special)
        return self._pieces[token_id]

    def texts(self, vocab_size: int) -> list[bytes]:
        """The bytes that each token adds to a text; empty for special tokens and unused ids."""
        return self._bytes(range(vocab_size), skip_special=True)

    def _bytes(self, ids: Sequence[int], *, skip_special: bool = False) -> list[bytes]:
        # Decode each after a dummy token, since SentencePiece drops a space at the start of a text.
        led = [(*self._lead, token_id) for token_id in ids]
        if _IS_1_0 or len(led) == 1:
            decoded = [self.decode(each, skip_special_tokens=skip_special) for each in led]
        else:  # this uses all cores, but `tokenizers` 1.0 does not have it
            decoded = self._codec.decode_batch(led, skip_special_tokens=skip_special)
        texts = (text.removeprefix(self._lead_text) for text in decoded)
        return [
            self._partial_bytes(token_id, text) if "\ufffd" in text else text.encode()
            for token_id, text in zip(ids, texts, strict=True)
        ]

    def _partial_bytes(self, token_id: int, text: str) -> bytes:
        # `tokenizers` cannot decode part of a character, so such bytes are read from the token's name.
        name: str = self._codec.id_to_token(token_id)
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        if all(letter in _BYTE_OF_LETTER for letter in name):
            return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        return text.encode()


def _compiled(tokenizer: Any) -> Any:
    if _IS_1_0:
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _ids(codec: Any, text: str) -> list[int]:
    # Unlike `encode`, `encode_batch` releases the GIL, so a long prompt does not stall other requests' replies.
    ids: list[int] = codec.encode_batch([text], add_special_tokens=False)[0].ids
    return ids


def _chunks(codec: Any, text: str) -> Iterator[list[int]]:
    """Tokenizes a long text in chunks, with the same result as tokenizing it whole.

    The only exception is a chunk boundary inside a run of thousands of the same character.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt holds half of a surrogate pair at character {error.start}.") from None
    start, known = 0, 0
    while start < len(text):
        stop_if_abandoned()
        end, overlap_tokens = _cut(codec, text, start + CHUNK_CHARACTERS)
        yield _ids(codec, text[start - _OVERLAP if known else start : end])[known:]
        start, known = end, overlap_tokens


def _cut(codec: Any, text: str, earliest: int) -> tuple[int, int]:
    """Finds a token boundary at or after the character index `earliest`, at which to end a chunk.

    Returns the boundary's index, and the number of tokens in the _OVERLAP characters before it. The next chunk is
    encoded with those characters as context, and then drops that many tokens. The number is 0 at the end of the text,
    or if no boundary was found.
    """
    if earliest + _SEARCHED + _OVERLAP >= len(text):
        return len(text), 0
    word_ends = [found.start() for found in islice(_WORD_END.finditer(text, earliest, earliest + _SEARCHED), 16)]
    for place in (*word_ends, *range(earliest, earliest + 32)):
        before = _ids(codec, text[place - _OVERLAP : place])
        if _ids(codec, text[place - _OVERLAP : place + _OVERLAP])[: len(before)] == before:
            return place, len(before)
    return earliest, 0
