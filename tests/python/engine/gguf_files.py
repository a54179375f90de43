"""The tiny files in tests/gguf, and edited copies of them, written by llama.cpp's `gguf` package."""

import json
from pathlib import Path

import gguf

FOLDER = Path(__file__).parents[2] / "gguf"
EXPECTED = json.loads((FOLDER / "expected.json").read_bytes())
TARGETS = {name: FOLDER / each["file"] for name, each in EXPECTED.items()}


def contents_of(path):
    """A file's metadata, and its tensors as (array, type). Quantized arrays hold each row's bytes."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}


def write(path, metadata, tensors):
    """Keys and tensors whose value is None are left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(source, path, metadata=None, tensors=None):
    old_metadata, old_tensors = contents_of(source)
    return write(path, old_metadata | (metadata or {}), old_tensors | (tensors or {}))
