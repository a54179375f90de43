"""The tiny vision towers from which tests/gguf/make_towers.py makes its mmproj files, and text models for them."""

import zlib

import numpy as np
import torch
from gguf_drafters import GEMMA, QWEN3_5
from gguf_files import FOLDER, TARGETS, contents_of, edited
from seeing_model import save_seeing, seeing_gemma, seeing_gemma_12b, seeing_qwen

IMAGE_TOKENS = ["<|image>", "<|image|>", "<image|>", "<|image_pad|>"]
_VIT = {"hidden_size": 32, "intermediate_size": 32}
_GEMMA = {"tower": _VIT | {"head_dim": 16, "patch_size": 4}, "hidden_size": GEMMA["hidden_size"]}
_EMBEDDER = {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 4}
_MODELS = {
    "gemma4": lambda: seeing_gemma(**_GEMMA),
    "gemma4-small": lambda: seeing_gemma(small=True, **_GEMMA),
    "gemma4-12b": lambda: seeing_gemma_12b(tower=_EMBEDDER, hidden_size=GEMMA["hidden_size"]),
    "qwen3_5": lambda: seeing_qwen(tower=_VIT | {"patch_size": 8}, hidden_size=QWEN3_5["hidden_size"]),
}
# The type that the converter writes for each.
TOWERS = {"gemma4": "bf16", "gemma4-small": "f16", "gemma4-12b": "bf16", "qwen3_5": "q8_0"}


def text_model(name, path, metadata=None, tensors=None):
    """A copy of a text model's file, whose last tokens are made the image tokens."""
    source = TARGETS[name.removesuffix("-12b")]
    tokens = contents_of(source)[0]["tokenizer.ggml.tokens"][: -len(IMAGE_TOKENS)] + IMAGE_TOKENS
    return edited(source, path, {"tokenizer.ggml.tokens": tokens} | (metadata or {}), tensors)


def tower_file(name):
    return FOLDER / "towers" / f"mmproj-{name}.gguf"


@torch.no_grad()
def save_original(name, folder):
    """Saves a whole model. Its tower's weights depend only on their names, so they stay those of the stored file."""
    model = _MODELS[name]()
    for key, tensor in model.state_dict().items():
        if "vis" not in key:
            continue
        values = np.random.default_rng(zlib.crc32(key.encode())).uniform(-1, 1, tensor.shape)
        if key.endswith(("_min", "_max")):
            values = (1 + values / 2) * (1 if key.endswith("_max") else -1)
        elif tensor.ndim > 1 and "pos" not in key.rpartition("vis")[2]:
            # Whole numbers, with 127 in every block of 32, are exact in Q8_0 too.
            values = np.round(127 * values)
            values.flat[::32] = np.copysign(127, values.flat[::32])
            values *= 2.0 ** round(np.log2((3 / tensor[0].numel()) ** 0.5 / 127))
        elif tensor.ndim == 1 and not key.endswith("bias"):
            values = (1 + values / 2) / (2 if "q_norm" in key or "k_norm" in key else 1)
        tensor.copy_(torch.tensor(values).bfloat16())
    return save_seeing(model, folder)
