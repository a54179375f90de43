"""Finds the files that go with a GGUF model and lie beside it."""

import logging
from dataclasses import dataclass

from ampflash.checkpoints.gguf.architectures import translate
from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.decoder import Translation
from ampflash.checkpoints.gguf.file_names import mtp_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Companions:
    """Which companions are wanted. The others are neither read nor downloaded."""

    mtp: bool = False  # Qwen's MTP layer, if the model's own file lacks it

    def of(self, model: Contents, own: Translation) -> dict[Contents, Translation]:
        """What each companion adds to the model's config and tensors."""
        return _mtp_beside(model, own) if self.mtp else {}


def _mtp_beside(model: Contents, own: Translation) -> dict[Contents, Translation]:
    if own.config.get("text_config", {}).get("mtp_num_hidden_layers") != 0:
        return {}
    for file in mtp_files(model.store.files, model.files[0]):
        contents = Contents(model.store, file)
        keys = (f"{model.architecture}.embedding_length", "general.architecture")
        if all(contents.metadata.get(key) == model.metadata[key] for key in keys):
            logger.info("The MTP layer comes from %s.", contents.origin)
            tensors = tuple(tensor for tensor in translate(contents).tensors if tensor.name.startswith("mtp."))
            return {contents: Translation({"text_config": {"mtp_num_hidden_layers": 1}}, tensors)}
    return {}
