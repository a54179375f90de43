"""Caches autotuning's measurements on disk, for each build, checkpoint and set of cards."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ampflash import _native
from ampflash.checkpoints.files import user_path
from ampflash.specs import EngineSpec
from ampflash.startup.devices import CPU

logger = logging.getLogger(__name__)


def measurements_path(spec: EngineSpec) -> Path:
    paths = {_native.__file__, *(tensor.path for tensor in spec.target.checkpoint.tensors or ())}
    files = {path: Path(path).stat() for path in sorted(paths)}
    setting = (
        [(path, status.st_size, status.st_mtime_ns) for path, status in files.items()],
        [_native.cards()[card].name if card != CPU else os.cpu_count() for card in spec.devices],
        replace(spec.target, checkpoint=replace(spec.target.checkpoint, tensors=None), max_positions=0),
        (spec.cache_precision, spec.unquantized_cache_layers),
        (spec.max_num_batched_tokens, spec.threads, spec.autotune.text),
    )
    root = user_path(os.environ.get("AMPFLASH_CACHE_ROOT") or "~/.cache/ampflash")
    return root / "autotune" / f"{hashlib.sha256(repr(setting).encode()).hexdigest()[:32]}.json"


def read_measurements(path: Path) -> dict[str, float]:
    """Returns no measurements if the file is missing or damaged."""
    try:
        return {str(name): float(value) for name, value in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def keep_measurements(path: Path, measurements: Mapping[str, float]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measurements, indent=1))
    except OSError as error:
        logger.info("Autotuning will run again next time, as its measurements cannot be kept: %s", error)
