"""Parses the header of one GGUF file: its metadata and its list of tensors.

The `gguf` package's reader is not used, because it takes longer over a large vocabulary than the rest of start-up.
The format is described in docs/gguf.md of github.com/ggml-org/ggml.
"""

import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from ampflash.checkpoints.files import refuse_lfs_pointer
from ampflash.checkpoints.gguf.tensor_types import BY_NAME, SUPPORTED, unsupported_name
from ampflash.errors import StartupError
from ampflash.specs import StoredTensor

# Limits far above any real file's, so that a damaged count costs little time and memory. Gemma-4's header has 16 MB,
# with 1.3 million array items.
_MAX_HEADER_BYTES = 2**27
_MAX_ARRAY_ITEMS = 2**22  # in all arrays together
_MAX_ENTRIES = 2**16  # keys, or tensors
_MAX_NAME_BYTES = 2**10
_MAX_TENSOR_BYTES = 2**40
_MAX_DIMENSIONS = 4

_CHUNK_BYTES = 2**22  # large, because each read may be an HTTP request to the hub
_STRING, _ARRAY = 8, 9
# The other types of metadata values, with their format characters for `struct`.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH, _LENGTH_BYTES = struct.Struct("<Q"), 8


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: Mapping[str, Any]  # numbers, strings, and lists of either
    tensors: tuple[StoredTensor, ...]  # under their GGUF names, with shapes in PyTorch's order
    unsupported: Mapping[str, str]  # the type of each tensor that `tensors` omits because the engine cannot read it
    modified_ns: int  # 0 for a file on the hub
    file_bytes: int
    needed_bytes: int  # where the last tensor ends

    def check_whole(self) -> None:
        if self.file_bytes < self.needed_bytes:
            raise _damaged(self.path, f"truncated: it has {self.file_bytes:,} of {self.needed_bytes:,} bytes")


def read_header(path: Path) -> Header:
    try:
        status = path.stat()
        with path.open("rb") as file:
            return parse_header(file, path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None


def parse_header(file: IO[bytes], path: Path, file_bytes: int, modified_ns: int = 0) -> Header:
    """Parses the header at the start of `file`. The tensors' data may be missing: see `Header.check_whole`."""
    reader = _Reader(file, path, file_bytes)
    reader.check_signature()
    tensor_count, key_count = (reader.count(what, _MAX_ENTRIES) for what in ("tensors", "metadata keys"))
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := reader.name()) in metadata:
            raise reader.damaged(f"it has the key {key!r} twice")
        metadata[key] = reader.value(key)
    tensors: dict[str, StoredTensor] = {}
    unsupported: dict[str, str] = {}
    for _ in range(tensor_count):
        name, shape, number, offset = reader.tensor_entry()
        if name in tensors or name in unsupported:
            raise reader.damaged(f"it lists the tensor {name!r} twice")
        if (kind := SUPPORTED.get(number)) is None:
            unsupported[name] = unsupported_name(number)
            continue
        if shape[-1] % kind.block_weights or not 0 < kind.bytes_of(shape) <= _MAX_TENSOR_BYTES:
            raise reader.damaged(f"{name!r} has the shape {list(shape)}, which no {kind.name} tensor can have")
        tensors[name] = StoredTensor(
            name=name, path=str(path), offset=offset, dtype=kind.name, shape=shape, modified_ns=modified_ns
        )

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or not 0 < alignment <= 2**20 or alignment.bit_count() != 1:
        raise reader.damaged(f"general.alignment is {alignment!r:.40}, not a power of two up to {2**20:,}")
    data_bytes = 0
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        expected = data_bytes + -data_bytes % alignment
        # Tensors lie end to end. Gaps are allowed only if the file has `unsupported` tensors, whose sizes are unknown.
        if tensor.offset < expected or (tensor.offset > expected and not unsupported):
            raise reader.damaged(
                f"{tensor.name!r} is at offset {tensor.offset:,}, but the tensors before it end at {expected:,}"
            )
        data_bytes = tensor.offset + BY_NAME[tensor.dtype].bytes_of(tensor.shape)
    start = reader.position + -reader.position % alignment
    placed = tuple(replace(tensor, offset=start + tensor.offset) for tensor in tensors.values())
    return Header(path, metadata, placed, unsupported, modified_ns, file_bytes, start + data_bytes if placed else 0)


def _damaged(path: Path, how: str) -> StartupError:
    return StartupError(f"{path} is {how}. Delete it and download it again.")


def _as_typed(value: float) -> float:
    """Undoes rounding to fp32, so that a top_p of 0.95 does not read as 0.949999988."""
    short = float(f"{value:.7g}")
    with suppress(OverflowError):
        return short if struct.pack("f", short) == struct.pack("f", value) else value
    return value


class _Reader:
    """Reads the fields of a header in order. Every count and length is checked before anything is allocated for it."""

    def __init__(self, file: IO[bytes], path: Path, file_bytes: int) -> None:
        self._file, self._path, self._file_bytes = file, path, file_bytes
        self._buffer = bytearray(file.read(_CHUNK_BYTES))
        self._items_left = _MAX_ARRAY_ITEMS
        self.position = 0

    def damaged(self, how: str) -> StartupError:
        return _damaged(self._path, f"damaged: {how}")

    def check_signature(self) -> None:
        refuse_lfs_pointer(self._path, bytes(self._buffer[:64]))
        if not b"GGUF".startswith(self._buffer[:4]):
            raise StartupError(
                f"{self._path} is not a GGUF file. Name a GGUF file, or the folder that holds config.json and the "
                "safetensors weights."
            )
        _, version = self._unpack("4sI")
        if version not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
            raise StartupError(f"{self._path} is a {kind} GGUF file. Only little-endian versions 2 and 3 are read.")

    def count(self, what: str, most: int, code: str = "Q") -> int:
        count: int = self._unpack(code)[0]
        if count > most:
            raise self.damaged(f"it claims {count:,} {what}")
        return count

    def name(self) -> str:
        length = self.count("bytes for a name", _MAX_NAME_BYTES)
        return str(self._unpack(f"{length}s")[0].decode(errors="replace"))

    def value(self, key: str) -> Any:
        (kind,) = self._unpack("I")
        if kind != _ARRAY:
            (value,) = self._values(key, kind, 1)
            return _as_typed(value) if _SCALARS.get(kind) == "f" else value
        (kind,) = self._unpack("I")
        count = self.count(f"items in {key!r}", self._items_left)
        self._items_left -= count
        return self._values(key, kind, count)

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """Reads a tensor's name, shape, type number and offset."""
        name = self.name()
        dimensions = self.count(f"dimensions for {name!r}", _MAX_DIMENSIONS, "I")
        *innermost_first, number, offset = self._unpack(f"{dimensions}QIQ")
        return name, tuple(reversed(innermost_first)) or (1,), number, offset

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind in _SCALARS:
            return list(self._unpack(f"{count}{_SCALARS[kind]}"))
        if kind != _STRING:
            raise self.damaged(f"{key!r} has values of the type number {kind}")
        # For a vocabulary this loop runs about a million times, so it avoids the slower `_unpack`.
        strings, buffer, end, length_at = [], self._buffer, self.position, _LENGTH.unpack_from
        for _ in range(count):
            if (start := end + _LENGTH_BYTES) > len(buffer):
                self._read_up_to(start)
            if (end := start + length_at(buffer, end)[0]) > len(buffer):
                if end > _MAX_HEADER_BYTES:
                    raise self.damaged(f"it claims {end - start:,} bytes for a string in {key!r}")
                self._read_up_to(end)
            strings.append(buffer[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        start = self.position
        self.position += struct.calcsize(f"<{layout}")
        self._read_up_to(self.position)
        return struct.unpack_from(f"<{layout}", self._buffer, start)

    def _read_up_to(self, end: int) -> None:
        if end > _MAX_HEADER_BYTES:
            raise self.damaged(f"its header runs past {_MAX_HEADER_BYTES:,} bytes")
        while len(self._buffer) < end:
            if end > self._file_bytes or not (chunk := self._file.read(_CHUNK_BYTES)):
                raise _damaged(self._path, f"truncated: its {self._file_bytes:,} bytes end inside the header")
            self._buffer += chunk
