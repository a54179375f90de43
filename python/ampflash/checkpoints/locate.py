"""Opens a model by its name: a local folder or GGUF file, or a Hugging Face repository.

A folder or repository of GGUF files may be followed by a colon and a quantization, as in owner/repo:Q4_K_M.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from ampflash.checkpoints.files import user_path
from ampflash.checkpoints.folder import ModelFolder
from ampflash.checkpoints.gguf.companions import Companions
from ampflash.checkpoints.gguf.model import GgufModel
from ampflash.checkpoints.gguf.store import Store
from ampflash.checkpoints.source import ModelSource

_NO_COMPANIONS = Companions()


def open_model(
    name: str, revision: str | None = None, download_dir: str | None = None, companions: Companions = _NO_COMPANIONS
) -> ModelSource:
    path = user_path(name)
    # os.path's checks never raise, unlike Path's, so a hub name works even if the working directory is unreadable.
    if os.path.isfile(path):  # noqa: PTH113
        return GgufModel(name, Store(path.parent), path.name, companions)
    place, colon, wanted = name.rpartition(":")
    if not (place and colon and wanted) or os.path.isdir(path):  # noqa: PTH112
        place, wanted = name, ""
    if os.path.isdir(path := user_path(place)):  # noqa: PTH112
        store, folder = Store(path), ModelFolder(name, path)
    else:
        from ampflash.checkpoints.hub import open_snapshot  # slow to import, and local models do not need it

        snapshot = open_snapshot(place, revision, download_dir, _why_no_folder(path), only_list=bool(wanted))
        store, folder = Store(snapshot.weights_path, snapshot), ModelFolder(name, snapshot.path, snapshot)
    if not wanted and (not store.files or _has_safetensors(store)):
        return folder
    return GgufModel(name, store, store.choose(place, wanted or None), companions)


def _has_safetensors(store: Store) -> bool:
    listed: Iterable[str] = store.snapshot.listed if store.snapshot else ()
    return any(file.endswith(".safetensors") for file in listed) or any(store.root.glob("*.safetensors"))


def _why_no_folder(path: Path) -> str:
    try:
        path = path.absolute()
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        return f"Cannot open {path} ({error.strerror})"
    else:
        return f"{path} is neither a folder nor a regular file"
    return f"There is no {'file' if path.suffix == '.gguf' else 'folder'} {path}"
