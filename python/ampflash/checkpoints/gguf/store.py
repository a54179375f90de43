"""Reads GGUF files from a local folder, or from a hub repository whose files may not be downloaded yet."""

import os
import struct
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ampflash.checkpoints.files import exists
from ampflash.checkpoints.gguf.file_names import choose_model
from ampflash.checkpoints.gguf.header import Header, parse_header, read_header
from ampflash.errors import StartupError
from ampflash.specs import StoredTensor

if TYPE_CHECKING:
    from ampflash.checkpoints.hub import Snapshot


class Store:
    """A folder or repository of GGUF files. Each `file` argument is a path relative to `root`."""

    def __init__(self, root: Path, snapshot: "Snapshot | None" = None) -> None:
        self.root, self.snapshot = root, snapshot
        self._headers: dict[str, Header] = {}

    @cached_property
    def files(self) -> list[str]:
        """The GGUF files that are here or can be downloaded."""
        if self.snapshot and not self.snapshot.hub_failure:
            return sorted(file for file in self.snapshot.listed if file.endswith(".gguf"))
        found = [*self.root.glob("*.gguf"), *self.root.glob("*/*.gguf" if self.snapshot else "MTP/*.gguf")]
        return sorted(str(path.relative_to(self.root)) for path in found if os.path.isfile(path))  # noqa: PTH113

    def choose(self, name: str, wanted: str | None) -> str:
        """Chooses a model's file by its quantization or name. `name` is the folder or repository, for messages."""
        if not (self.snapshot and self.snapshot.hub_failure):
            return choose_model(name, self.files, wanted)
        try:
            return choose_model(name, self.files, wanted)
        except StartupError as error:
            raise StartupError(f"The cached copy of {error} {self.snapshot.hub_failure}") from None

    def has(self, file: str) -> bool:
        return exists(self.root / file) or self.is_remote(file)

    def header(self, file: str) -> Header:
        """Reads a file's header. From the hub, this downloads little more than the header."""
        if file not in self._headers:
            if self.snapshot and self.is_remote(file):
                with self.snapshot.opened(file) as (stream, size):
                    self._headers[file] = parse_header(stream, self.root / file, size)
            else:
                self._headers[file] = read_header(self.root / file)
        return self._headers[file]

    def floats(self, tensor: StoredTensor) -> tuple[float, ...] | None:
        """Reads a small F32 vector. None if its file is truncated."""
        file, layout = str(Path(tensor.path).relative_to(self.root)), struct.Struct(f"<{tensor.shape[0]}f")
        if self.header(file).file_bytes < tensor.offset + layout.size:
            return None
        if self.snapshot and self.is_remote(file):
            with self.snapshot.opened(file) as (stream, _):
                stream.seek(tensor.offset)
                return layout.unpack(stream.read(layout.size))
        with Path(tensor.path).open("rb") as local:
            return layout.unpack(os.pread(local.fileno(), layout.size, tensor.offset))

    def is_remote(self, file: str) -> bool:
        return self.snapshot is not None and file in self.files and not exists(self.root / file)

    def is_whole(self, file: str) -> bool:
        return not self.is_remote(file) and self.header(file).file_bytes >= self.header(file).needed_bytes

    def with_data(self, files: Sequence[str], tensors: Iterable[StoredTensor]) -> list[StoredTensor]:
        """Downloads any of `files` that are missing, and refuses truncated ones. Returns `tensors`, with mtimes set."""
        for file in files:
            self.header(file).check_whole()
        if self.snapshot and (remote := [file for file in files if self.is_remote(file)]):
            self.snapshot.fetch(remote)
            for file in remote:
                self._headers[file] = read_header(self.root / file)
                self._headers[file].check_whole()
        times = {str(self.root / file): self.header(file).modified_ns for file in files}
        return [replace(tensor, modified_ns=times[tensor.path]) for tensor in tensors]

    def without_data(self, files: Sequence[str], tensors: Iterable[StoredTensor]) -> list[StoredTensor]:
        """Returns `tensors` for planning memory, with a sparse stand-in for each missing or truncated file.

        The stand-ins are needed because the engine maps the files even when it only plans.
        """
        sparse = {str(self.root / file): self._sparse_copy(file) for file in files if not self.is_whole(file)}
        return [
            replace(each, path=sparse[each.path], modified_ns=0) if each.path in sparse else each for each in tensors
        ]

    @cached_property
    def _temporary(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="ampflash-")

    def _sparse_copy(self, file: str) -> str:
        header = self.header(file)
        try:
            path = Path(self._temporary.name, header.path.name)
            if not path.exists():
                with path.open("wb") as copy:
                    copy.truncate(header.needed_bytes)
                    # If the embedding and the LM head had equal bytes (all zeros here), the engine would plan only one
                    # table for both. So make them differ.
                    for head in (tensor for tensor in header.tensors if tensor.name == "output.weight"):
                        os.pwrite(copy.fileno(), b"\1", head.offset)
        except OSError as error:
            header.check_whole()
            raise StartupError(f"Cannot make a sparse file to plan {file} with: {error}. Check TMPDIR.") from None
        return str(path)
