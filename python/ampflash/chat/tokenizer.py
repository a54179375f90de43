"""A model's tokenizer.json, with the special tokens that tokenizer_config.json names."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from ampflash.checkpoints.files import read_text
from ampflash.checkpoints.folder import ModelFolder
from ampflash.errors import RequestError, StartupError

# Byte-level BPE writes a printable byte as itself, and the others, in order, as U+0100 onwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Piece(NamedTuple):
    """What one token adds to a text. It may be part of a character."""

    data: bytes
    special: bool

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Tokenizer:
    """Thread-safe."""

    def __init__(self, folder: ModelFolder, *, needs_bos: bool) -> None:
        path = folder.path / "tokenizer.json"
        text = read_text(path)
        try:
            self._codec = _load(text)
        except Exception as error:  # tokenizers raises the base class
            raise StartupError(f"{path} is not a tokenizer ({error}). Download it again.") from None
        settings = folder.optional_json("special_tokens_map.json") | folder.optional_json("tokenizer_config.json")
        names = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
        # bos_token, eos_token and the like, which chat templates refer to.
        self.named_tokens = {
            key: name for key, name in names.items() if key.endswith("_token") and isinstance(name, str)
        }
        self.eos = self.token_id(self.named_tokens.get("eos_token", ""))
        self.bos = self.token_id(self.named_tokens.get("bos_token", ""))
        self._needs_bos = needs_bos or settings.get("add_bos_token") is True
        self._pieces: dict[int, Piece] = {}
        self._lead = self.encode("a")
        self._lead_text = self.decode(self._lead)

    @cached_property
    def longest_token(self) -> int:
        """In characters. A text needs at least its length divided by this many tokens."""
        return max(map(len, self._codec.get_vocab()))

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._codec.token_to_id(token)
        return token_id

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The prompt holds half of a surrogate pair at character {error.start}.") from None
        # The batch call releases the GIL, so a long prompt does not stall other streams.
        ids: list[int] = self._codec.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        if not add_special_tokens or self.bos is None:
            return ids
        # Gemma writes nonsense without exactly one <bos>, and its tokenizer.json may add none.
        if ids[:2] == [self.bos] * 2:
            return ids[1:]
        return [self.bos, *ids] if self._needs_bos and ids[:1] != [self.bos] else ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._codec.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def piece(self, token_id: int) -> Piece:
        if token_id not in self._pieces:
            special = not self.decode([token_id], skip_special_tokens=True) and bool(self.decode([token_id]))
            self._pieces[token_id] = Piece(self._bytes(token_id), special)
        return self._pieces[token_id]

    def texts(self, vocab_size: int) -> list[bytes]:
        """What each token adds to a text: nothing, if it is special or has no name."""
        return [self._bytes(token_id, skip_special=True) for token_id in range(vocab_size)]

    def _bytes(self, token_id: int, *, skip_special: bool = False) -> bytes:
        # Decoded behind another token, since SentencePiece drops the space that opens a text.
        text = self.decode([*self._lead, token_id], skip_special_tokens=skip_special).removeprefix(self._lead_text)
        if "\ufffd" not in text:
            return text.encode()
        # The library returns no partial characters, so they are read from the token's name.
        name: str = self._codec.id_to_token(token_id)
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        if all(letter in _BYTE_OF_LETTER for letter in name):
            return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        return text.encode()


def _load(text: str) -> Any:
    """tokenizers 1.0 encodes through a compiled object; it needs Python 3.11, so 0.x is supported too."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(text)
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
