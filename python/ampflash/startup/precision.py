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
from ampflash.specs import AutotuneSpec, DFlashSpec, EngineSpec, LayerSpec
from ampflash.specs.models import ExpertsSpec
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
    target, drafter = spec.target, spec.drafter
    # "auto" quantizes the embedding, LM head and drafter only if the target is large and quantized. Only then are these
    # 16-bit weights a large share of the memory traffic in decoding. A model with experts reads only a small part of
    # its layers' weights for each token, so there an embedding table of half the size counts as large.
    has_experts = any(isinstance(layer.feed_forward, ExpertsSpec) for layer in target.decoder.layers)
    large = _LARGE_TABLE_WEIGHTS // 2 if has_experts else _LARGE_TABLE_WEIGHTS
    pays = is_quantized(target.checkpoint) and target.vocab_size * target.decoder.hidden_size >= large
    tables = [tensor for tensor in target.checkpoint.tensors or () if _TABLE.search(tensor.name)]
    tables_in_blocks = bool(tables) and all(map(is_in_blocks, tables))  # they are already quantized, in a GGUF file
    autotunes = pays and spec.devices[0] >= 0  # a CPU would take minutes to autotune

    def quantizes(choice: str) -> bool:
        return pays if choice == "auto" else choice != "stored"

    # In Gemma-4 E2B and E4B, the per-layer embeddings are half of the model. Quantize them so that it fits small cards.
    layer_table = target.vocab_size * target.decoder.layer_input_size * len(target.decoder.layers)
    crowds = options.embedding_precision == "auto" and spec.devices[0] >= 0 and layer_table >= _LARGE_TABLE_WEIGHTS
    checks_tables = options.embedding_precision == "auto" and (crowds or autotunes) and not tables_in_blocks
    if checks_tables or (options.embedding_precision not in ("auto", "stored") and not tables_in_blocks):
        in_halves = options.embedding_precision == "int4x2" or (options.embedding_precision == "auto" and pays)
        logger.info("The embedding and the head are rounded to 8 bits; --embedding-precision stored keeps them.")
        target = replace(target, table_precision="int8", head_in_halves=in_halves)
    if drafter and drafter.has_weights and quantizes(options.drafter_precision):
        logger.info("The drafter is rounded to 4 bits, which changes no answer; --drafter-precision stored keeps it.")
        drafter = replace(drafter, decoder=replace(drafter.decoder, precision="int4"))
    # If DFlash uses the target's LM head and GGUF has already quantized it, "auto" makes no 4-bit copy. The copy would
    # take much memory from the KV cache and save little time, as DFlash reads the head only once a round.
    borrows_blocks = tables_in_blocks and isinstance(drafter, DFlashSpec) and not drafter.own_head_size
    keeps_head = borrows_blocks and options.drafter_head_precision == "auto"
    if drafter and drafter.has_weights and quantizes(options.drafter_head_precision) and not keeps_head:
        logger.info("The drafter's head is rounded to 4 bits; --drafter-head-precision stored keeps it.")
        drafter = without_rare_tokens(replace(drafter, head_precision="int4"), target)
    autotune = AutotuneSpec(
        rounds="bf16" if options.decode_arithmetic == "auto" and not autotunes else options.decode_arithmetic,
        prefill="bf16" if options.prefill_arithmetic == "auto" and not autotunes else options.prefill_arithmetic,
        checks_tables=checks_tables,
        skips_checks=options.load_format == "dummy",
    )
    return _with_cache_precision(replace(spec, target=target, drafter=drafter, autotune=autotune), options)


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
    logger.info(
        "The KV cache is rounded to %d bits, as --kv-cache-dtype asks.%s", 4 if precision == "int4" else 8, details
    )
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
