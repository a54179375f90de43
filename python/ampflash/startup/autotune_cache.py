"""Caches autotuning's measurements on disk, for each build, checkpoint and set of cards."""

import hashlib
import json
import logging
import os
import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ampflash import _native
from ampflash.checkpoints.files import file_version, user_path
from ampflash.specs import EngineSpec
from ampflash.startup.devices import CPU

logger = logging.getLogger(__name__)


def measurements_path(spec: EngineSpec) -> Path:
    paths = {_native.__file__, *(tensor.path for tensor in spec.target.checkpoint.tensors or ())}
    setting = (
        [(path, file_version(path)) for path in sorted(paths)],
        [_native.cards()[card].name if card != CPU else os.cpu_count() for card in spec.devices],
        replace(spec.target, checkpoint=replace(spec.target.checkpoint, tensors=None), max_positions=0),
        (spec.cache_precision, spec.unquantized_cache_layers),
        (spec.max_num_batched_tokens, spec.threads, spec.vision and spec.vision.max_tokens),
        (spec.autotune.prompts, spec.autotune.long_prompts, spec.autotune.stop_tokens),
    )
    root = user_path(os.environ.get("AMPFLASH_CACHE_ROOT") or "~/.cache/ampflash")
    return root / "autotune" / f"{hashlib.sha256(repr(setting).encode()).hexdigest()[:32]}.json"


def read_measurements(path: Path) -> dict[str, float]:
    """Reads the cached measurements. Returns an empty dict if the file is missing or damaged."""
    try:
        kept = json.loads(path.read_bytes())
        measurements: dict[str, float] = kept["measurements"]
        return measurements if kept["checksum"] == _checksum(path, measurements) else {}
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return {}


def keep_measurements(path: Path, measurements: dict[str, float]) -> None:
    """Saves the measurements atomically, since another server may be using the same file."""
    content = json.dumps({"measurements": measurements, "checksum": _checksum(path, measurements)}, indent=1)
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(content)
        draft.replace(path)
    except OSError as error:
        logger.info("Autotuning will run again next time, as its measurements cannot be kept: %s", error)
        with suppress(OSError):
            draft.unlink()


def _checksum(path: Path, measurements: dict[str, float]) -> str:
    return hashlib.sha256(json.dumps([path.name, measurements], sort_keys=True).encode()).hexdigest()
