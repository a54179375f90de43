"""What start-up reads from a model, however the model is stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from ampflash.schema import Json
from ampflash.specs import StoredTensor


class Section(NamedTuple):
    """Settings in transformers' JSON format, not yet validated."""

    content: Json
    origin: str  # where the settings were read, for error messages


@dataclass(frozen=True)
class TemplateFile:
    text: str  # Jinja
    source: str  # where the template was read, for error messages


@dataclass(frozen=True)
class StoredTokenizer:
    definition: str  # JSON, for tokenizers.Tokenizer.from_str
    settings: Json  # bos_token, eos_token, add_bos_token and the like
    origin: str  # where the definition was read, for error messages


class ModelSource(Protocol):
    """A model's config, tensors, tokenizer and chat template. A missing or damaged part raises StartupError."""

    name: str  # as the user gave it
    path: Path
    from_hub: bool
    config_origin: str  # names the config in error messages

    def config(self) -> Json: ...

    def generation_config(self) -> Section: ...

    def image_processor_config(self) -> Section: ...

    def quantization_config(self) -> Section | None:
        """Quantization settings that are stored apart from the model's config."""

    def has(self, file: str) -> bool:
        """Whether a file of this name comes with the model."""

    def has_weights(self) -> bool:
        """Whether the weights are on this machine."""

    def needs_download(self) -> bool: ...

    def tensors(self) -> tuple[StoredTensor, ...]:
        """Lists the model's tensors, downloading the weights first if necessary."""

    def for_planning(self) -> "ModelSource | None":
        """A source that lists the tensors without their data, so that memory can be planned before any download.

        None if the config alone gives the tensors' sizes.
        """

    def has_tokenizer(self) -> bool: ...

    def tokenizer(self) -> StoredTokenizer: ...

    def chat_template(self) -> TemplateFile | None: ...
