"""Opens a model by its name, which is a local path or a Hugging Face repository."""

import os
from pathlib import Path

from ampflash.checkpoints.files import user_path
from ampflash.checkpoints.folder import ModelFolder
from ampflash.checkpoints.source import ModelSource
from ampflash.errors import StartupError


def open_model(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelSource:
    path = user_path(name)
    # os.path's checks never raise, unlike Path's, so a hub name works even if the working directory is unreadable.
    if os.path.isdir(path):  # noqa: PTH112
        return ModelFolder(name, path)
    if os.path.exists(path):  # noqa: PTH110
        raise StartupError(
            f"{name} is a file. Name the folder that holds config.json and the safetensors weights; "
            "GGUF files are not supported."
        )
    from ampflash.checkpoints.hub import open_snapshot  # slow to import, and local models do not need it

    snapshot = open_snapshot(name, revision, download_dir, _why_no_folder(path))
    return ModelFolder(name, snapshot.path, snapshot)


def _why_no_folder(path: Path) -> str:
    try:
        path = path.absolute()
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        return f"Cannot open {path} ({error.strerror})"
    return f"There is no folder {path}"
