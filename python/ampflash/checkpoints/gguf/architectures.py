"""Lists the GGUF architectures that ampflash reads, and refuses the others by name."""

import logging
from collections.abc import Callable

from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.decoder import Translation
from ampflash.checkpoints.gguf.dflash import translate_dflash
from ampflash.checkpoints.gguf.gemma4 import translate_assistant, translate_gemma4
from ampflash.checkpoints.gguf.llama import translate_llama, translate_qwen3
from ampflash.checkpoints.gguf.qwen3_5 import translate_qwen3_5
from ampflash.errors import StartupError

logger = logging.getLogger(__name__)

# For each `general.architecture`, the function that presents such a file as a transformers checkpoint.
_ARCHITECTURES: dict[str, Callable[[Contents], Translation]] = {
    "gemma4": translate_gemma4,
    "qwen35": translate_qwen3_5,
    "qwen35moe": translate_qwen3_5,
    "qwen3": translate_qwen3,
    "llama": translate_llama,
    "gemma4-assistant": translate_assistant,
    "dflash": translate_dflash,
}


def translate(contents: Contents) -> Translation:
    origin, architecture = contents.origin, contents.architecture
    if architecture == "clip":
        raise StartupError(f"{origin} is a vision tower (an mmproj file). Name the model, and pass this as --mmproj.")
    if contents.kind in ("adapter", "imatrix"):
        raise StartupError(f"{origin} is an {contents.kind} file, not a model.")
    if architecture not in _ARCHITECTURES:
        raise StartupError(
            f"{origin} has the architecture {architecture!r:.80}, which ampflash does not implement. It reads GGUF "
            f"files of {', '.join(_ARCHITECTURES)}."
        )
    if any(key.startswith("prism.hadamard.") for key in contents.metadata):
        raise StartupError(
            f"{origin} has Hadamard-rotated weights (prism.hadamard), which ampflash does not implement."
        )
    contents.check_types()
    _note_mixed_experts(contents)
    return _ARCHITECTURES[architecture](contents)


def _note_mixed_experts(contents: Contents) -> None:
    types = {name: tensor.dtype for name, tensor in contents.tensors.items()}
    pairs = [(kind, types.get(name.replace("ffn_gate_exps", "ffn_up_exps"), kind)) for name, kind in types.items()]
    if mixed := [f"{gate} and {up}" for gate, up in pairs if gate != up]:
        logger.warning(
            "In %d layer(s) of %s, the experts' gate and up have different types (%s). Both are widened to one format, "
            "which can take three times their memory. See docs/formats.md.",
            *(len(mixed), contents.origin, "; ".join(sorted(set(mixed)))),
        )
