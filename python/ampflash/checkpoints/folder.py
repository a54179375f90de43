"""Finds a model's files, in a folder or on the Hugging Face hub."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ampflash.checkpoints.files import exists, read_json, user_path
from ampflash.errors import StartupError
from ampflash.schema import Json

# Fetched first, so that a model that cannot run is refused before its weights are downloaded.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "mask_embedding.pt",
)


@dataclass(frozen=True)
class ModelFolder:
    name: str  # as the user gave it
    path: Path
    from_hub: bool = False
    download_dir: str | None = None

    def has(self, file: str) -> bool:
        return exists(self.path / file)

    def config(self) -> Json:
        if not self.has("config.json"):
            raise StartupError(
                f"{self.name} has no config.json. Name a folder or hub repository with config.json and "
                "safetensors weights; GGUF files are not supported."
            )
        return read_json(self.path / "config.json")

    def optional_json(self, file: str) -> Json:
        return read_json(self.path / file) if self.has(file) else {}

    def describe(self, file: str) -> str:
        return f"{self.name.rstrip('/')}/{file}"

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads those of `files` that the hub has and the cache lacks."""
        if self.from_hub and not all(map(self.has, files)):
            # A snapshot's folder is named after its commit, so the weights match the config already read.
            _download(self.name, files, revision=self.path.name, download_dir=self.download_dir)


def open_model(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelFolder:
    path = user_path(name)
    # Unlike Path's tests these never raise, so a hub name works from a working directory that cannot be read.
    if os.path.isdir(path):  # noqa: PTH112
        return ModelFolder(name, path)
    if os.path.exists(path):  # noqa: PTH110
        raise StartupError(
            f"{name} is a file. Name the folder that holds config.json and the safetensors weights; "
            "GGUF files are not supported."
        )
    return ModelFolder(name, _download(name, _SMALL_FILES, revision, download_dir), True, download_dir)


def _why_no_folder(path: Path) -> str:
    try:
        path = path.absolute()
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        return f"Cannot open {path} ({error.strerror})"
    return f"There is no folder {path}"


def _download(name: str, files: Sequence[str], revision: str | None, download_dir: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and folders do not need it

    no_folder = _why_no_folder(user_path(name))
    try:
        return Path(snapshot_download(name, revision=revision, cache_dir=download_dir, allow_patterns=list(files)))
    except errors.HFValidationError:
        raise StartupError(f"{no_folder}. Check the path.") from None
    except errors.GatedRepoError:
        raise StartupError(
            f"{name} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision}. Check --revision.") from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"{no_folder}, and the hub has no model {name}. Check the name; a private model needs HF_TOKEN."
        ) from None
    except errors.LocalEntryNotFoundError:
        raise StartupError(
            f"{no_folder}, the cache has no whole copy of {name}, and the hub did not serve it. "
            "Check the path, the connection and HF_HUB_OFFLINE."
        ) from None
    except Exception as error:  # the hub's transports raise types of their own, which change between releases
        reason = " ".join(str(error).split())
        raise StartupError(f"Downloading {name} failed: {reason} Run the command again to resume.") from None
