"""Test pictures, questions about them, and a checkpoint with a vision tower."""

import base64
import io
import json
import shutil

import PIL.Image
from harness import TARGET, user
from random_models import save
from seeing_model import seeing_gemma


def png(colour, size=(96, 96)):
    PIL.Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(colour, size=(96, 96)):
    return "data:image/png;base64," + base64.b64encode(png(colour, size)).decode()


def asking(*urls, text="What is this?"):
    return user([*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}])


def seeing_checkpoint(folder):
    """A random vision model with the tiny test model's tokenizer. Three ordinary tokens serve as its image tokens."""
    folder = save(seeing_gemma(vocab_size=4104), folder)
    shutil.copyfile(TARGET / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((TARGET / "tokenizer.json").read_bytes())
    config = json.loads((folder / "config.json").read_bytes())
    names = {"boi_token_id": "<|image>", "image_token_id": "<|image|>", "eoi_token_id": "<image|>"}
    for token, (key, name) in enumerate(names.items(), 4096):
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": token, "content": name})
        config[key] = token
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
