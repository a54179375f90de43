"""Reads a model from a GGUF file, local or on the hub. Implements ModelSource."""

import copy

from pydantic import Field

from ampflash.checkpoints.files import merged
from ampflash.checkpoints.gguf.architectures import translate
from ampflash.checkpoints.gguf.companions import Companions
from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.store import Store
from ampflash.checkpoints.gguf.tokenizer import build_tokenizer
from ampflash.checkpoints.source import Section, StoredTokenizer, TemplateFile
from ampflash.schema import Json, Many, Schema
from ampflash.specs import StoredTensor

# llama.cpp's defaults. They are used if a file has no sampling settings, as with Ollama's files and older ones.
_LLAMA_CPP_SAMPLING: Json = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


class _Sampling(Schema):
    """The metadata under `general.sampling`, with the names that generation_config.json has."""

    temperature: float | None = Field(default=None, alias="temp")
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(default=None, alias="penalty_repeat")


class _Tokens(Schema):
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    eos_token_ids: Many[int] = Field(default=[], max_length=2**10)  # in Ollama's files
    suppress_tokens: Many[int] | None = None


class _Template(Schema):
    chat_template: str | None = None


class GgufModel:
    def __init__(self, name: str, store: Store, file: str, companions: Companions) -> None:
        self.name, self.from_hub = name, store.snapshot is not None
        self._contents = Contents(store, file)
        self.path = store.root / self._contents.files[0]
        self.config_origin = f"{name} (its metadata)"
        own = translate(self._contents)
        self._translations = [(self._contents, own), *companions.of(self._contents, own.config)]
        self._files = [(contents.store, file) for contents, _ in self._translations for file in contents.files]
        self._locate = Store.with_data

    def config(self) -> Json:
        config: Json = {}
        for _, translation in self._translations:
            config = merged(config, translation.config)
        return config

    def generation_config(self) -> Section:
        tokens = self._contents.settings(_Tokens, "tokenizer.ggml")
        ends = {tokens.eos_token_id, tokens.eot_token_id, tokens.eom_token_id, *tokens.eos_token_ids}
        sampling = self._contents.settings(_Sampling, "general.sampling").model_dump(exclude_none=True)
        settings = (sampling or _LLAMA_CPP_SAMPLING) | {
            "eos_token_id": sorted(token for token in ends if token is not None),
            "suppress_tokens": tokens.suppress_tokens,
        }
        return Section(settings, f"{self.name} (general.sampling)")

    def image_processor_config(self) -> Section:
        return Section(self.config().get("image_processor", {}), self.config_origin)

    def quantization_config(self) -> None:
        """A GGUF file has none, since each tensor's type gives its quantization."""

    def has(self, file: str) -> bool:
        return False

    def has_weights(self) -> bool:
        return all(store.is_whole(file) for store, file in self._files)

    def needs_download(self) -> bool:
        return any(store.is_remote(file) for store, file in self._files)

    def tensors(self) -> tuple[StoredTensor, ...]:
        return tuple(
            tensor
            for contents, translation in self._translations
            for tensor in self._locate(contents.store, contents.files, translation.tensors)
        )

    def for_planning(self) -> "GgufModel":
        planned = copy.copy(self)
        planned._locate = Store.without_data
        return planned

    def has_tokenizer(self) -> bool:
        return "tokenizer.ggml.tokens" in self._contents.metadata

    def tokenizer(self) -> StoredTokenizer:
        return build_tokenizer(self._contents)

    def chat_template(self) -> TemplateFile | None:
        text = self._contents.settings(_Template, "tokenizer").chat_template
        return None if text is None else TemplateFile(text, f"{self.name} (tokenizer.chat_template)")
