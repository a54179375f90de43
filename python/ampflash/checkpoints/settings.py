"""Reads the JSON that checkpoints and users supply into typed objects."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ampflash.errors import StartupError, first_problem

Json = dict[str, Any]


class Settings(BaseModel):
    """Unknown keys are ignored, and null means the same as absent."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


SettingsT = TypeVar("SettingsT", bound=Settings)


def parse(kind: type[SettingsT], data: object, source: str) -> SettingsT:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise StartupError(f"{source}: {first_problem(error)[1]}.") from None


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
    """`base` with `overrides` laid over it, object by object."""
    result = dict(base)
    for key, value in overrides.items():
        both_objects = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_objects else value
    return result
