"""Finds a GGUF model's companions: the separate files that hold its vision tower, or Qwen's MTP layer."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from ampflash.checkpoints.files import user_path
from ampflash.checkpoints.gguf.architectures import translate
from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.decoder import Translation
from ampflash.checkpoints.gguf.file_names import mtp_files, projectors
from ampflash.checkpoints.gguf.projector import translate_projector
from ampflash.checkpoints.gguf.store import Store
from ampflash.checkpoints.gguf.tokenizer import Vocabulary
from ampflash.errors import StartupError
from ampflash.schema import Json

logger = logging.getLogger(__name__)

Translated = tuple[Contents, Translation]


@dataclass(frozen=True, kw_only=True)
class Companions:
    """Which companions are wanted. The others are neither read nor downloaded."""

    tower: bool = False
    mmproj: str | None = None  # the tower's file, if the user has named it
    mtp: bool = False

    def of(self, model: Contents, config: Json) -> list[Translated]:
        """What each companion adds to the model's config and tensors."""
        found = (self.tower and _tower(model, config, self.mmproj), self.mtp and _mtp_layer(model, config))
        return [each for each in found if each]


def _tower(model: Contents, config: Json, named: str | None) -> Translated | None:
    if "text_config" not in config and named is None:  # a text-only family, such as Llama or Qwen3
        return None
    candidates: Iterable[Contents]
    if named is None:
        beside = projectors(model.store.files, model.files[0], may_be_foreign=model.store.snapshot is None)
        candidates = chain([model], _readable(model.store, beside))
    elif named in model.store.files:
        candidates = [Contents(model.store, named)]
    else:
        candidates = [Contents(Store(user_path(named).parent), user_path(named).name)]
    tokens = model.settings(Vocabulary, "tokenizer.ggml").tokens
    for contents in candidates:
        if translation := translate_projector(contents, config, tokens):
            logger.info("The vision tower comes from %s; --language-model-only leaves it out.", contents.origin)
            return contents, translation
    if named is not None:
        raise StartupError(f"--mmproj {named} holds no vision tower that ampflash can use with {model.origin}.")
    logger.info("No mmproj file beside the model is known to fit it, so only text is served. --mmproj names one.")
    return None


def _mtp_layer(model: Contents, config: Json) -> Translated | None:
    # Look for a separate file only if the model is a Qwen3.5 without its MTP layer. Other families lack this key.
    if config.get("text_config", {}).get("mtp_num_hidden_layers") != 0:
        return None
    keys = ("general.architecture", f"{model.architecture}.embedding_length")
    for contents in _readable(model.store, mtp_files(model.store.files, model.files[0])):
        if all(contents.metadata.get(key) == model.metadata[key] for key in keys):
            logger.info("The MTP layer comes from %s.", contents.origin)
            tensors = tuple(tensor for tensor in translate(contents).tensors if tensor.name.startswith("mtp."))
            return contents, Translation({"text_config": {"mtp_num_hidden_layers": 1}}, tensors)
    return None


def _readable(store: Store, files: Iterable[str]) -> Iterator[Contents]:
    """Opens each file. In a local folder a damaged one is skipped, since it may belong to another model."""
    for file in files:
        try:
            yield Contents(store, file)
        except StartupError as error:
            if store.snapshot:
                raise
            logger.warning("%s It is left out.", error)
