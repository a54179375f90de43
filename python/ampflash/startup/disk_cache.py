"""Sets up the disk cache's folder and identity.

The identity is a hash of the weights, settings and build. An engine reads only files written under its own identity.
"""

import errno
import hashlib
import json
import os
from dataclasses import replace

from ampflash import _native
from ampflash.checkpoints.files import file_version, user_path
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.specs import Checkpoint, DiskCacheSpec, EngineSpec
from ampflash.startup.devices import CPU

_DEFAULT_LIMIT_BYTES = 32 << 30
# The fields of EngineSpec that the identity leaves out, because they do not affect the cached keys and values. What
# autotuning chooses does affect them, but is known only later, so the C++ engine adds that to the identity.
_IRRELEVANT = {
    *("max_model_len", "max_num_seqs", "memory_utilization", "memory_limit_bytes", "kv_cache_bytes"),
    *("host_cache_bytes", "disk_cache", "sleep_mode", "devices", "nccl_library", "use_graphs", "threads"),
    *("autotune", "token_texts"),
}


def with_disk_cache(spec: EngineSpec, options: EngineOptions) -> EngineSpec:
    if options.disk_cache is None:
        return spec
    folder = user_path(options.disk_cache).absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk must not stop the server
            raise StartupError(f"--disk-cache cannot use {folder} as a folder: {error.strerror}.") from None
    limit_bytes = options.disk_cache_size or _DEFAULT_LIMIT_BYTES
    return replace(spec, disk_cache=DiskCacheSpec(folder=os.fsencode(folder), limit_bytes=limit_bytes))


def with_identity(spec: EngineSpec) -> EngineSpec:
    """Fills in `DiskCacheSpec.identity`. Call it on the final spec."""
    if spec.disk_cache is None:
        return spec
    settings = {name: value for name, value in vars(spec).items() if name not in _IRRELEVANT}
    cards = [_native.cards()[card].name if card != CPU else "cpu" for card in spec.devices]
    described = json.dumps([file_version(_native.__file__), cards, settings], default=_describe)
    identity = hashlib.sha256(described.encode()).hexdigest()
    return replace(spec, disk_cache=replace(spec.disk_cache, identity=identity))


def _describe(part: object) -> object:
    """Turns one of the spec's dataclasses into JSON's types."""
    paths = {tensor.path for tensor in part.tensors or ()} if isinstance(part, Checkpoint) else set()
    return type(part).__name__, vars(part), [file_version(path) for path in sorted(paths)]
