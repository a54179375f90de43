"""Optional tests inside a real vLLM. docs/contributing/development.md says how to run them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

MINIATURE = Path(__file__).parents[1] / "miniature"


def expanded(packed, scales):
    """Dequantizes AutoRound's symmetric int4: eight inputs in each word, with the zero point 8."""
    codes = (packed[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1) - 8
    return (codes.view(len(scales), -1, codes.shape[1]) * scales[:, None].float()).flatten(0, 1).T


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """The tiny test model, dequantized to bf16 so that vLLM can run it on any CPU."""
    folder = tmp_path_factory.mktemp("vllm") / "target"
    shutil.copytree(MINIATURE / "target-autoround", folder, ignore=shutil.ignore_patterns("model.*", "*quantization*"))
    stored = load_file(MINIATURE / "target-autoround" / "model.safetensors")
    weights = {}
    for name, tensor in stored.items():
        module, kind = name.replace("language_model.", "").rsplit(".", 1)
        if kind == "qweight":
            weights[f"{module}.weight"] = (
                expanded(tensor, stored[name.replace("qweight", "scales")]).bfloat16().contiguous()
            )
        elif kind not in ("qzeros", "scales"):
            weights[f"{module}.{kind}"] = tensor
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())["text_config"]
    (folder / "config.json").write_text(json.dumps({**config, "architectures": ["Gemma4ForCausalLM"]}))
    return folder


@pytest.fixture(scope="session")
def miniature():
    return MINIATURE
