"""The log lines about an engine that has just started."""

import logging
import os

from ampflash import _native
from ampflash.specs import EngineSpec
from ampflash.startup.devices import GIB

logger = logging.getLogger(__name__)


def log_start(spec: EngineSpec, engine: _native.Engine, seconds: float) -> None:
    """Logs the start-up summary. The first four lines copy vLLM's wording, for scripts that parse vLLM's log."""
    plan = engine.plan
    logger.info("Model loading took %.2f GiB memory and %.1f seconds", plan.weight_bytes / GIB, seconds)
    logger.info("Available KV cache memory: %.2f GiB", plan.cache_bytes / GIB)
    logger.info("GPU KV cache size: %s tokens", f"{plan.cache_tokens:,}")
    logger.info("Maximum concurrency for %s tokens per request: %.2fx", f"{plan.max_model_len:,}", plan.concurrency)
    if plan.state_bytes:
        logger.info(
            "Each request and each cached prefix takes %.0f MiB a rank for its recurrent state, so the cache holds at "
            "most %d.",
            *(plan.state_bytes / 2**20, plan.short_concurrency),
        )
    if disk := spec.disk_cache:
        logger.info("Prefixes are also cached in %s, up to %.4g GiB.", os.fsdecode(disk.folder), disk.limit_bytes / GIB)
    if plan.host_weight_bytes:
        logger.info("The vision tower waits in host memory (%.2f GiB a rank).", plan.host_weight_bytes / GIB)
    if plan.max_chunk != spec.max_num_batched_tokens:
        logger.info("Prompts are read %d tokens at a time.", plan.max_chunk)
    if not spec.max_model_len:
        logger.info(
            "With no --max-model-len, the context is the longest that fits: %s of the model's %s tokens.",
            *(f"{plan.max_model_len:,}", f"{spec.target.max_positions:,}"),
        )
    if spec.drafter and spec.drafter.drafts_trees:
        logger.info(
            "Drafting trees by %s%s, sized for the best throughput; num_speculative_tokens asks for chains.",
            spec.drafter.method,
            " and prompt lookup" if spec.drafter.drafting == "trees_with_lookup" else "",
        )
    elif spec.drafter is not None:
        logger.info("Drafting up to %d tokens a round by %s.", spec.drafter.depth, spec.drafter.method)
    if probes := engine.probes:
        results = ", ".join(f"{probe.acceptance_length:.2f} at scale {probe.embedding_scale:g}" for probe in probes)
        logger.info(
            "The drafter's embedding scale is %g. Tokens a round in the probe: %s.",
            *(probes[0].embedding_scale, results),
        )
