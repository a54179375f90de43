"""Reads the text and JSON files of a checkpoint."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ampflash.errors import StartupError
from ampflash.schema import Json


def user_path(text: str) -> Path:
    """Expands ~ in a path. Unlike Path.expanduser, leaves `~name` unchanged if there is no such user."""
    if "\0" in text:
        raise StartupError(f"{text!r} is not a path, as it holds a null character.")
    return Path(os.path.expanduser(text))  # noqa: PTH111


def exists(path: Path) -> bool:
    """Whether the path exists. Raises if that cannot be told, for example without permission."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    return True


def file_version(path: str) -> tuple[int, ...]:
    """A cheap substitute for a hash of the file. It includes the ctime, which tools cannot set, unlike the mtime."""
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")


def read_text(path: Path) -> str:
    try:
        content = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    refuse_lfs_pointer(path, content[:64].encode())
    return content


def read_json(path: Path) -> Json:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object. Correct it, or download it again.")
    return content


def merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> Json:
    """A copy of `base`, updated with `overrides`. Nested objects are merged, not replaced."""
    result = dict(base)
    for key, value in overrides.items():
        both_objects = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_objects else value
    return result
