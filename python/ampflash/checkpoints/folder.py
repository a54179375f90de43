"""Reads a model from a folder in Hugging Face's layout, local or in the hub's cache. Implements ModelSource."""

from pathlib import Path
from typing import TYPE_CHECKING

from ampflash.checkpoints.files import exists, read_json, read_text
from ampflash.checkpoints.safetensors import read_headers
from ampflash.checkpoints.source import Section, StoredTokenizer, TemplateFile
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse
from ampflash.specs import StoredTensor

if TYPE_CHECKING:
    from ampflash.checkpoints.hub import Snapshot

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"


class _Index(Schema):
    weight_map: dict[str, str]


class ModelFolder:
    def __init__(self, name: str, path: Path, snapshot: "Snapshot | None" = None) -> None:
        self.name, self.path, self._snapshot = name, path, snapshot
        self.from_hub = snapshot is not None
        self.config_origin = self._origin("config.json")
        self._weights_path = snapshot.weights_path if snapshot else path

    def config(self) -> Json:
        if not self.has("config.json"):
            raise StartupError(
                f"{self.name} has no config.json. Name a folder or hub repository with config.json and "
                "safetensors weights, or a GGUF file."
            )
        return read_json(self.path / "config.json")

    def generation_config(self) -> Section:
        return self._section("generation_config.json")

    def image_processor_config(self) -> Section:
        """The image settings. As in transformers, processor_config.json wins over preprocessor_config.json."""
        processor, origin = self._section("processor_config.json")
        if (images := processor.get("image_processor")) is not None:
            return Section(images, f"{origin} (image_processor)")
        return self._section("preprocessor_config.json")

    def quantization_config(self) -> Section | None:
        if (section := self._section("quantization_config.json")).content:
            return section
        gptq, origin = self._section("quantize_config.json")  # AutoGPTQ's file, which may lack `quant_method`
        return Section({"quant_method": "gptq"} | gptq, origin) if gptq else None

    def has(self, file: str) -> bool:
        """Whether the model has this file.

        A file that the hub lists but the cache lacks is downloaded first, so that the caller does not take it for
        absent and silently use default settings.
        """
        if self._snapshot and file in self._snapshot.listed and not exists(self.path / file):
            self._snapshot.fetch([file])
        return exists(self.path / file)

    def has_weights(self) -> bool:
        return not self.needs_download() and any(self._weights_path.glob("*.safetensors*"))

    def needs_download(self) -> bool:
        return bool(self._uncached_files())

    def tensors(self) -> tuple[StoredTensor, ...]:
        if self._snapshot and (uncached := self._uncached_files()):
            self._snapshot.fetch(uncached)
        return read_headers(self._weights_path / file for file in self._weight_files())

    def for_planning(self) -> None:
        return None

    def has_tokenizer(self) -> bool:
        return self.has("tokenizer.json")

    def tokenizer(self) -> StoredTokenizer:
        if not self.has_tokenizer():
            raise StartupError(
                f"{self.name} has no tokenizer.json. Copy it there, or name a model that has it with --tokenizer."
            )
        path = self.path / "tokenizer.json"
        settings = self._section("special_tokens_map.json").content | self._section("tokenizer_config.json").content
        return StoredTokenizer(read_text(path), settings, str(path))

    def chat_template(self) -> TemplateFile | None:
        if self.has(file := "chat_template.jinja"):
            return TemplateFile(read_text(self.path / file), self._origin(file))
        for file in ("tokenizer_config.json", "chat_template.json"):
            text = self._section(file).content.get("chat_template")
            if isinstance(text, list):  # several templates, each with a name
                named = {entry.get("name"): entry.get("template") for entry in text if isinstance(entry, dict)}
                text = named.get("default")
            if isinstance(text, str):
                return TemplateFile(text, self._origin(file))
        return None

    def _origin(self, file: str) -> str:
        return f"{self.name.rstrip('/')}/{file}"

    def _section(self, file: str) -> Section:
        return Section(read_json(self.path / file) if self.has(file) else {}, self._origin(file))

    def _is_on_disk(self, weight_file: str) -> bool:
        return exists(self._weights_path / weight_file)

    def _shards(self) -> list[str]:
        index = parse(_Index, read_json(self._weights_path / _INDEX), self._origin(_INDEX))
        return sorted(set(index.weight_map.values()))

    def _uncached_files(self) -> list[str]:
        if self._snapshot is None or self._is_on_disk(_SINGLE_FILE):
            return []
        if not self._is_on_disk(_INDEX):
            return [_INDEX if _INDEX in self._snapshot.listed else _SINGLE_FILE]
        missing = [file for file in self._shards() if not self._is_on_disk(file)]
        return [_SINGLE_FILE] if missing and _SINGLE_FILE in self._snapshot.listed else missing

    def _weight_files(self) -> list[str]:
        """Lists the weight files. model.safetensors wins over a shard index, since converters leave stale indexes."""
        if self._is_on_disk(_SINGLE_FILE):
            return [_SINGLE_FILE]
        if not self._is_on_disk(_INDEX):
            raise StartupError(
                f"{self.name} has neither {_SINGLE_FILE} nor {_INDEX}. Download the safetensors weights with their "
                "index, or pass --load-format dummy to run on random values."
            )
        files = self._shards()
        if missing := [file for file in files if not self._is_on_disk(file)]:
            raise StartupError(
                f"{self.name} lacks {', '.join(missing)}, which {_INDEX} lists among its {len(files)} shards. "
                "Finish the download."
            )
        return files
