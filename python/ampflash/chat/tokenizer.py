"""A model's tokenizer.json, with the special tokens that tokenizer_config.json names."""

from collections.abc import Sequence
from typing import Any

import tokenizers

from ampflash.checkpoints.folder import ModelFolder
from ampflash.checkpoints.settings import read_text
from ampflash.errors import StartupError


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
        self._bos = self.token_id(self.named_tokens.get("bos_token", ""))
        self._needs_bos = needs_bos or settings.get("add_bos_token") is True

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._codec.token_to_id(token)
        return token_id

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not stall other streams.
        ids: list[int] = self._codec.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        if not add_special_tokens or self._bos is None:
            return ids
        # Gemma writes nonsense without exactly one <bos>, and its tokenizer.json may add none.
        if ids[:2] == [self._bos] * 2:
            return ids[1:]
        return [self._bos, *ids] if self._needs_bos and ids[:1] != [self._bos] else ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._codec.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text


def _load(text: str) -> Any:
    """tokenizers 1.0 encodes through a compiled object; it needs Python 3.11, so 0.x is supported too."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(text)
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
