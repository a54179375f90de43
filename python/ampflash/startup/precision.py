"""Chooses which weights to quantize at load. Each choice is logged with the flag that turns it off."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from ampflash.checkpoints.gguf.tensor_types import is_in_blocks
from ampflash.checkpoints.quantization import is_quantized
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.specs import AutotuneSpec, DFlashSpec, EngineSpec, LayerSpec, ModelDrafterSpec, TargetSpec
from ampflash.specs.models import ExpertsSpec
from ampflash.startup.devices import CPU
from ampflash.startup.speculation import without_rare_tokens

logger = logging.getLogger(__name__)

_LARGE_TABLE_WEIGHTS = 2**29  # an embedding table with this many weights (1 GiB in bf16) counts as large
_TABLE = re.compile(r"(embed_tokens\w*|lm_head)\.weight$")
_CACHE_PRECISIONS: dict[str, Literal["int8", "int4", "fp8"]] = {
    "int8_per_token_head": "int8",
    "int4_per_token_head": "int4",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
}


def with_precisions(spec: EngineSpec, options: EngineOptions) -> EngineSpec:
    autotunes = _rounding_pays(spec.target) and CPU not in spec.devices  # a CPU would take minutes to autotune
    tables = _table_precision(spec, options.embedding_precision)
    target, drafter = spec.target, spec.drafter
    if tables != "stored":
        logger.info("The embedding and the head are rounded to 8 bits; --embedding-precision stored keeps them.")
        target = replace(target, table_precision="int8", head_in_halves=tables == "int4x2")
    if drafter and drafter.has_weights:
        drafter = _with_drafter_precision(drafter, target, options)
    autotune = AutotuneSpec(
        rounds="bf16" if options.decode_arithmetic == "auto" and not autotunes else options.decode_arithmetic,
        prefill="bf16" if options.prefill_arithmetic == "auto" and not autotunes else options.prefill_arithmetic,
        checks_tables=options.embedding_precision == "auto" and tables != "stored",
        skips_checks=options.load_format == "dummy",
    )
    return _with_cache_precision(replace(spec, target=target, drafter=drafter, autotune=autotune), options)


def has_quantized_tables(target: TargetSpec) -> bool:
    """Whether the file has already quantized the embedding and the LM head, as a GGUF file may."""
    tables = [tensor for tensor in target.checkpoint.tensors or () if _TABLE.search(tensor.name)]
    return bool(tables) and all(map(is_in_blocks, tables))


def cache_bits(kv_cache_dtype: str) -> int:
    """The bits of a cached number under this --kv-cache-dtype."""
    return {None: 16, "int4": 4}.get(_CACHE_PRECISIONS.get(kv_cache_dtype), 8)


def _rounding_pays(target: TargetSpec) -> bool:
    """Whether a 16-bit LM head and drafter would be a large share of the bytes that a decoding round reads."""
    # A model with experts reads few of its layers' weights for each token, so a smaller head is already a large share.
    has_experts = any(isinstance(layer.feed_forward, ExpertsSpec) for layer in target.decoder.layers)
    large = _LARGE_TABLE_WEIGHTS // 2 if has_experts else _LARGE_TABLE_WEIGHTS
    return is_quantized(target.checkpoint) and target.vocab_size * target.decoder.hidden_size >= large


def _table_precision(spec: EngineSpec, asked: str) -> str:
    """Resolves --embedding-precision to "stored", "int8" or "int4x2"."""
    target = spec.target
    if has_quantized_tables(target):
        if asked not in ("auto", "stored"):
            logger.info("--embedding-precision %s has no effect: the file has quantized the embedding and head.", asked)
        return "stored"
    if asked != "auto":
        return asked
    if CPU in spec.devices:  # "auto" rounds only with an accuracy check, which would take a CPU minutes
        return "stored"
    if _rounding_pays(target):
        return "int4x2"
    # In Gemma-4 E2B and E4B, the per-layer embeddings are half of the model. Quantize them so that it fits small cards.
    layer_table = target.vocab_size * target.decoder.layer_input_size * len(target.decoder.layers)
    return "int8" if layer_table >= _LARGE_TABLE_WEIGHTS else "stored"


def _with_drafter_precision(drafter: ModelDrafterSpec, target: TargetSpec, options: EngineOptions) -> ModelDrafterSpec:
    pays = _rounding_pays(target)
    if options.drafter_precision == "int4" or (options.drafter_precision == "auto" and pays):
        logger.info("The drafter is rounded to 4 bits, which changes no answer; --drafter-precision stored keeps it.")
        drafter = replace(drafter, decoder=replace(drafter.decoder, precision="int4"))
    # If DFlash uses the target's LM head and GGUF has already quantized it, "auto" makes no 4-bit copy. The copy would
    # take much memory from the KV cache and save little time, as DFlash reads the head only once a round.
    shares_quantized_head = (
        isinstance(drafter, DFlashSpec) and not drafter.own_head_size and has_quantized_tables(target)
    )
    head = options.drafter_head_precision
    if head == "int4" or (head == "auto" and pays and not shares_quantized_head):
        logger.info("The drafter's head is rounded to 4 bits; --drafter-head-precision stored keeps it.")
        drafter = without_rare_tokens(replace(drafter, head_precision="int4"), target)
    return drafter


def _with_cache_precision(spec: EngineSpec, options: EngineOptions) -> EngineSpec:
    layers = spec.target.decoder.attention_layers()
    skipped = sorted({index for name in options.kv_cache_dtype_skip_layers for index in _layers_named(name, layers)})
    if (precision := _CACHE_PRECISIONS.get(options.kv_cache_dtype)) is None:
        return spec
    details = ""
    if precision == "int4" and any(layer.window and index not in skipped for index, layer in _cached(layers)):
        details += " Sliding-window layers get 8."
    if skipped:
        details += f" --kv-cache-dtype-skip-layers leaves {len(skipped)} of {len(_cached(layers))} layers in 16."
    bits = cache_bits(options.kv_cache_dtype)
    logger.info("The KV cache is rounded to %d bits, as --kv-cache-dtype asks.%s", bits, details)
    return replace(spec, cache_precision=precision, unquantized_cache_layers=tuple(skipped))


def _cached(layers: Mapping[int, LayerSpec]) -> list[tuple[int, LayerSpec]]:
    """The layers that have a KV cache of their own, each with its index."""
    return [(index, layer) for index, layer in layers.items() if layer.keys_from < 0]


def _layers_named(name: str, layers: Mapping[int, LayerSpec]) -> list[int]:
    if name == "sliding_window":
        return [index for index, layer in _cached(layers) if layer.window]
    if named := [index for index, _ in _cached(layers) if str(index) == str(name)]:
        return named
    raise StartupError(
        "--kv-cache-dtype-skip-layers takes sliding_window, or the numbers of layers that have a KV cache, "
        f"from 0 to {_cached(layers)[-1][0]}, with spaces between them. It cannot take {name!r}."
    )
