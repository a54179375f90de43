"""Switches the KV cache to int8 if the context that fits with a 16-bit cache is too short to be useful."""

import logging
from dataclasses import replace

from ampflash import _native
from ampflash.options import EngineOptions
from ampflash.specs import EngineSpec
from ampflash.startup.devices import CPU

logger = logging.getLogger(__name__)

SHORT_CONTEXT = 8192  # a context below this is too short for most clients


def needs_smaller_cache(spec: EngineSpec, options: EngineOptions, card_bytes: int = 0) -> bool:
    """Whether the context is too short, and no flag fixes its length or the cache's size or type."""
    is_fixed = spec.max_model_len or spec.kv_cache_bytes or options.kv_cache_dtype_skip_layers
    if is_fixed or options.kv_cache_dtype != "auto" or CPU in spec.devices:
        return False
    return _context(spec, card_bytes) < min(SHORT_CONTEXT, spec.target.max_positions)


def with_useful_context(spec: EngineSpec, options: EngineOptions, card_bytes: int = 0) -> EngineSpec:
    """Returns `spec` with an int8 KV cache, if `needs_smaller_cache` and int8 gives a longer context.

    With `card_bytes`, it plans for idle cards of that size, in place of this machine's.
    """
    if not needs_smaller_cache(spec, options, card_bytes):
        return spec
    rounded = replace(spec, cache_precision="int8")
    before, after = _context(spec, card_bytes), _context(rounded, card_bytes)
    if after <= before:
        return spec
    logger.warning(
        "A 16-bit KV cache would hold only %s tokens of context, so it is rounded to 8 bits, and holds %s. "
        "--kv-cache-dtype bfloat16 keeps 16.",
        *(f"{before:,}", f"{after:,}"),
    )
    return rounded


def _context(spec: EngineSpec, card_bytes: int) -> int:
    try:
        return _native.plan(spec, card_bytes).max_model_len
    except _native.Error:  # if this spec is used, starting the engine raises the same error for the user
        return 0
