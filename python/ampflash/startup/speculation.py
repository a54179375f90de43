"""Turns vLLM's --speculative-config into a drafter for the engine."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict, Field, PositiveFloat

from ampflash.checkpoints.decoder import Count
from ampflash.checkpoints.drafter import Drafter, read_drafter, read_own_mtp
from ampflash.checkpoints.locate import open_model
from ampflash.checkpoints.source import ModelSource
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.schema import Json, Schema, parse
from ampflash.specs import DFlashSpec, ModelDrafterSpec, MtpSpec, PromptLookupSpec, TargetSpec

logger = logging.getLogger(__name__)

_PROMPT_LOOKUP = ("ngram", "[ngram]", "ngram_gpu")
# Without a "model", these values of "method" mean the target's own MTP layer.
_MTP = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp", "deepseek_mtp", "gemma4_mtp")
# The values of "method" allowed with a "model". The drafter's kind comes from its checkpoint, not from "method".
_MODEL_METHODS = ("dflash", "dflash2", "dspark", "dspine", "draft_model", *_MTP)
# Keys that only tune vLLM's drafting. They are accepted and ignored.
_INERT_KEYS = (
    "parallel_drafting",
    "draft_tensor_parallel_size",
    "disable_padded_drafter_batch",
    "disable_by_batch_size",
    "enforce_eager",
    "max_model_len",
    "quantization",
    "draft_sample_method",
    "use_local_argmax_reduction",
    "moe_backend",
)
# For each vocabulary size, the range of token ids that English text and code seldom use. Qwen3.5's vocabulary has
# English and code first, then other languages (this range), and last the special tokens.
_RARE_TOKENS = {248_320: (98_304, 247_936)}


class SpeculativeConfig(Schema):
    model_config = ConfigDict(extra="forbid")

    method: str | None = None
    model: str | None = Field(default=None, min_length=1)
    revision: str | None = None
    num_speculative_tokens: Count | None = None
    attention_backend: str | None = None
    prompt_lookup_min: Count | None = None
    prompt_lookup_max: Count | None = None
    rejection_sample_method: str | None = None  # only "synthetic" has an effect
    synthetic_acceptance_length: float | None = Field(default=None, ge=1, le=32)
    embedding_scale: PositiveFloat | None = None  # not in vLLM; if unset, the engine finds it at start-up

    def wants_mtp(self) -> bool:
        return (self.method or "").lower() in _MTP

    def wants_own_mtp(self, target_name: str) -> bool:
        return self.wants_mtp() and self.model in (None, target_name)


def parse_speculative_config(settings: Mapping[str, Any]) -> SpeculativeConfig:
    if inert := [key for key in settings if key in _INERT_KEYS]:
        logger.info("These keys of --speculative-config have no effect here: %s.", ", ".join(inert))
    config = parse(SpeculativeConfig, {k: v for k, v in settings.items() if k not in inert}, "--speculative-config")
    if config.method is not None and config.method.lower() not in (*_MODEL_METHODS, *_PROMPT_LOOKUP):
        raise StartupError(
            f'--speculative-config: the method "{config.method}" is not supported. Use dflash, dspark, mtp or ngram.'
        )
    if (config.rejection_sample_method == "synthetic") != (config.synthetic_acceptance_length is not None):
        raise StartupError(
            '--speculative-config: "rejection_sample_method": "synthetic" goes with "synthetic_acceptance_length".'
        )
    if config.synthetic_acceptance_length:
        logger.warning("Drafts are accepted whether they are right or not: answers are nonsense, fit only for timing.")
    return config


def choose_drafter(
    config: SpeculativeConfig, target: TargetSpec, source: ModelSource, target_config: Json, options: EngineOptions
) -> Drafter | PromptLookupSpec:
    if (config.method or config.model or "").lower() in _PROMPT_LOOKUP:
        return _prompt_lookup(config)
    if config.wants_own_mtp(options.model):
        drafter = read_own_mtp(source, target_config, target)
    elif config.model is None:
        raise StartupError('--speculative-config needs a "model" (a drafter), or the "method" mtp or ngram.')
    else:
        own_source = open_model(config.model, config.revision, options.download_dir)
        drafter = read_drafter(own_source, target, wants_mtp=config.wants_mtp())
    spec = drafter.spec
    if isinstance(spec, DFlashSpec):
        spec = _configured_dflash(spec, config)
    else:
        spec = replace(spec, depth=config.num_speculative_tokens or spec.depth)
    if config.num_speculative_tokens is None and config.synthetic_acceptance_length is None:
        spec = replace(spec, drafting="trees_with_lookup")
    return replace(drafter, spec=spec)


def without_rare_tokens(drafter: ModelDrafterSpec, target: TargetSpec) -> ModelDrafterSpec:
    """Lets a drafter that uses the target's LM head skip the rare tokens, if those are known for this vocabulary."""
    rare = _RARE_TOKENS.get(target.vocab_size)
    if rare and (isinstance(drafter, MtpSpec) or (isinstance(drafter, DFlashSpec) and drafter.own_head_size == 0)):
        logger.info("The drafter's head skips other languages' tokens until a request uses them.")
        return replace(drafter, rare_tokens=rare)
    return drafter


def _configured_dflash(spec: DFlashSpec, config: SpeculativeConfig) -> DFlashSpec:
    wanted = config.num_speculative_tokens or spec.depth
    most = spec.block_size - spec.first_draft_row
    if wanted > most:
        logger.info(
            "num_speculative_tokens is clamped from %d to %d: the drafter's block of %d yields %d drafts.",
            *(wanted, most, spec.block_size, most),
        )
    scales = (config.embedding_scale,) if config.embedding_scale else spec.embedding_scales
    return replace(spec, depth=min(wanted, most), embedding_scales=scales)


def _prompt_lookup(config: SpeculativeConfig) -> PromptLookupSpec:
    # As in vLLM, a missing bound takes the other's value, and both default to 5.
    shortest = config.prompt_lookup_min or config.prompt_lookup_max or 5
    longest = config.prompt_lookup_max or shortest
    if shortest > longest:
        raise StartupError(f"--speculative-config: prompt_lookup_min {shortest} exceeds prompt_lookup_max {longest}.")
    return PromptLookupSpec(depth=config.num_speculative_tokens or 7, min_match=shortest, max_match=longest)
