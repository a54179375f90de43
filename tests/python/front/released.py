"""Finds Gemma-4's and Qwen3.5's released tokenizers and templates. They are not shipped, so tests skip without them."""

import json
import lzma
import os
from pathlib import Path

import pytest
from harness import CHECKOUT, TARGET, copy_of

FILES = Path(os.environ.get("AMPFLASH_TEST_GEMMA_FILES") or CHECKOUT.parent / "shared/reference/gemma-4-files")
TEMPLATES = FILES / "templates"
INTEL_TEMPLATE = TEMPLATES / "2026-04-28-intel.jinja"

needs_released_files = pytest.mark.skipif(not FILES.is_dir(), reason="AMPFLASH_TEST_GEMMA_FILES names no folder")

QWEN_FILES = Path(os.environ.get("AMPFLASH_TEST_QWEN_FILES") or CHECKOUT.parent / "shared/reference/configs")
QWEN_TEMPLATES = sorted(QWEN_FILES.glob("**/*.jinja"))
QWEN_TOKENIZER = QWEN_FILES / "tokenizer.json"


def released_tokenizer_json():
    return lzma.decompress((FILES / "tokenizer.json.xz").read_bytes())


def with_released_tokenizer(folder, template=INTEL_TEMPLATE):
    """The tiny test model with the released tokenizer and template, and no weights. It needs `--load-format dummy`."""
    copy = copy_of(TARGET, folder, text_config__vocab_size=262144, text_config__eos_token_id=1, eos_token_id=[1, 106])
    (copy / "model.safetensors").unlink()
    (copy / "tokenizer.json").write_bytes(released_tokenizer_json())
    (copy / "chat_template.jinja").write_bytes(template.read_bytes())
    generation = json.loads((copy / "generation_config.json").read_bytes())
    (copy / "generation_config.json").write_text(json.dumps(generation | {"eos_token_id": [1, 106, 50]}))
    return copy
