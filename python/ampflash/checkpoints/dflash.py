"""Reads the config of a DFlash-family drafter, in z-lab's format or in that of the `speculators` library."""

import math
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, AliasPath, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ampflash.checkpoints.decoder import Count, DecoderConfig, LayerType, Size
from ampflash.checkpoints.dspine import BRIDGE_KEY, DSPINE_MODULES, as_dspine, bridge_matrices
from ampflash.checkpoints.fit import refuse_misfit
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse
from ampflash.specs import Checkpoint, DFlashSpec, StoredTensor, TargetSpec

SUGGESTION = "Use a DFlash drafter, such as z-lab/gemma-4-31B-it-DFlash or z-lab/Qwen3.8-27B-DFlash2."
_MODULES = {"fc", "hidden_norm", "norm", "embed_tokens", "lm_head", "d2t", "t2d"}
_LAYER_MODULES = {"input_layernorm", "post_attention_layernorm", "self_attn", "mlp"}
_SUCCESSOR_MODULES = {
    "DFlash2": {"attention_conv", "mlp_conv", "candidate_selector"},
    "DSpark": {"markov_head", "confidence_head"},
    "DSpine": DSPINE_MODULES,
}


class _DFlash2(Schema):
    conv_kernel_size: Count = 2
    conv_group_size: Count = 16
    selector_rank: Count = 256
    selector_top_k: Count = 16


class _DSpark(Schema):
    markov_rank: Annotated[int, Field(ge=0, le=2**12)] = 256
    markov_head_type: Literal["vanilla"] = "vanilla"


class _Flat(Schema):
    """A drafter's settings in z-lab's format.

    A key may be at the config's top level or in `dflash_config`, so this is parsed from the two merged.
    """

    target_layer_ids: list[int] = Field(min_length=1)
    block_size: Count = Field(ge=2)
    mask_token_id: NonNegativeInt
    num_target_layers: int | None = None
    is_causal: bool | None = Field(default=None, validation_alias=AliasChoices("causal", "is_causal"))
    final_logit_softcapping: NonNegativeFloat = 0.0
    input_embedding_scale: PositiveFloat | None = None
    output_multiplier: PositiveFloat = 1.0


class _Nested(Schema):
    transformer_layer_config: DecoderConfig
    aux_hidden_state_layer_ids: list[int] = Field(min_length=1)
    block_size: Count = Field(ge=2)
    mask_token_id: NonNegativeInt
    draft_vocab_size: Size | None = None
    target_hidden_size: int | None = None
    sample_from_anchor: bool = False
    sliding_window_non_causal: bool = False
    speculative_tokens: PositiveInt | None = Field(
        default=None, validation_alias=AliasPath("speculators_config", "proposal_methods", 0, "speculative_tokens")
    )


def read_dflash(origin: str, config: Json, checkpoint: Checkpoint, target: TargetSpec) -> DFlashSpec:
    match config.get("speculators_model_type"):
        case "dflash":
            return _read_nested(origin, config, checkpoint, target)
        case "dflash2":
            spec = _read_nested(origin, {"sliding_window_non_causal": True} | config, checkpoint, target)
            return _as_dflash2(spec, parse(_DFlash2, config, origin))
        case "dspark":
            spec = _read_nested(origin, {"sample_from_anchor": True} | config, checkpoint, target)
            return replace(spec, method="DSpark", markov_rank=parse(_DSpark, config, origin).markov_rank)
    settings = config | config["dflash_config"]
    if BRIDGE_KEY in settings:  # a DSpine config claims to be DFlash, and only its extra keys reveal it
        return as_dspine(_read_flat(origin, config | {"is_causal": True}, checkpoint, target), settings, origin)
    spec = _read_flat(origin, config, checkpoint, target)
    if "selector_rank" in settings or "DFlash2DraftModel" in (config.get("architectures") or ()):
        return _as_dflash2(spec, parse(_DFlash2, settings, origin))
    return spec


def with_dflash_tensors(spec: DFlashSpec, tensors: tuple[StoredTensor, ...], vocab_size: int) -> DFlashSpec:
    """Adds the checkpoint's tensors to the spec, and notes whether they include an embedding and an LM head."""
    known = _MODULES | _LAYER_MODULES | _SUCCESSOR_MODULES.get(spec.method, set())
    modules = set()
    for tensor in tensors:
        path = tensor.name.split(".")
        module = path[2] if path[0] == "layers" and path[2:] else path[0]
        if module not in known:
            raise StartupError(
                f"{spec.checkpoint.source} holds {tensor.name}, which no plain {spec.method} drafter has. {SUGGESTION}"
            )
        modules.add(module)
    if spec.method == "DSpine":
        tensors = tuple(each for tensor in tensors for each in bridge_matrices(tensor, len(spec.decoder.layers)))
    return replace(
        spec,
        checkpoint=replace(spec.checkpoint, tensors=tuple(map(_as_the_engine_reads, tensors))),
        own_embedding="embed_tokens" in modules,
        own_head_size=(spec.own_head_size or vocab_size) if "lm_head" in modules else 0,
    )


def _as_the_engine_reads(tensor: StoredTensor) -> StoredTensor:
    """Flattens DFlash2's convolution kernels into vectors, and adds `.weight` to the names of its codebooks.

    The engine's loader reads only vectors, and matrices whose names end in `.weight`.
    """
    if tensor.name.endswith(".base_kernel"):
        return replace(tensor, shape=(math.prod(tensor.shape),))
    return replace(tensor, name=f"{tensor.name}.weight") if tensor.name.endswith("_codebook") else tensor


def _as_dflash2(spec: DFlashSpec, config: _DFlash2) -> DFlashSpec:
    return replace(
        spec,
        method="DFlash2",
        decoder=replace(spec.decoder, conv_kernel_size=config.conv_kernel_size, conv_group_size=config.conv_group_size),
        selector_rank=config.selector_rank,
        selector_top_k=config.selector_top_k,
    )


def _read_flat(origin: str, config: Json, checkpoint: Checkpoint, target: TargetSpec) -> DFlashSpec:
    body = parse(DecoderConfig, config, origin)
    flat = parse(_Flat, config | config["dflash_config"], origin)
    causal: dict[LayerType, bool] = {
        "sliding_attention": flat.is_causal is not False,
        "full_attention": flat.is_causal is True,
    }
    # Gemma multiplies its embeddings by `embedding_scale`. z-lab's configs do not say whether the drafter was trained
    # with that factor or without it, so start-up tries both.
    scales = (flat.input_embedding_scale,) if flat.input_embedding_scale else (target.embedding_scale, 1.0)
    spec = DFlashSpec(
        checkpoint=checkpoint,
        decoder=body.decoder(origin, family="qwen3", prefix="", causal=causal),
        taps=tuple(flat.target_layer_ids),
        block_size=flat.block_size,
        first_draft_row=1,
        depth=flat.block_size - 1,
        mask_token=flat.mask_token_id,
        own_embedding=False,
        own_head_size=0,
        embedding_scales=tuple(dict.fromkeys(scales)),
        logit_scale=flat.output_multiplier,
        logit_cap=flat.final_logit_softcapping,
    )
    _check_fit(spec, target, vocab_size=body.vocab_size, layers=flat.num_target_layers)
    return spec


def _read_nested(origin: str, config: Json, checkpoint: Checkpoint, target: TargetSpec) -> DFlashSpec:
    nested = parse(_Nested, config, origin)
    body = nested.transformer_layer_config
    causal: dict[LayerType, bool] = {"sliding_attention": not nested.sliding_window_non_causal, "full_attention": False}
    first_draft_row = 0 if nested.sample_from_anchor else 1
    head_size = nested.draft_vocab_size or body.vocab_size
    # Only a drafter with a reduced vocabulary has its own LM head and embedding. The others use the target's.
    reduced = head_size < body.vocab_size
    spec = DFlashSpec(
        checkpoint=checkpoint,
        decoder=body.decoder(origin, family="qwen3", prefix="", causal=causal),
        # Subtract 1, because `speculators` counts the embedding as layer 0.
        taps=tuple(layer - 1 for layer in nested.aux_hidden_state_layer_ids),
        block_size=nested.block_size,
        first_draft_row=first_draft_row,
        depth=nested.speculative_tokens or nested.block_size - first_draft_row,
        mask_token=nested.mask_token_id,
        own_embedding=reduced,
        own_head_size=head_size if reduced else 0,
        embedding_scales=(1.0,),
    )
    _check_fit(spec, target, vocab_size=body.vocab_size, tapped_size=nested.target_hidden_size)
    return spec


def _check_fit(
    drafter: DFlashSpec,
    target: TargetSpec,
    *,
    vocab_size: int,
    layers: int | None = None,
    tapped_size: int | None = None,
) -> None:
    target_layers = len(target.decoder.layers)
    expectations = [
        ("hidden size", drafter.decoder.hidden_size, target.decoder.hidden_size),
        ("hidden size", tapped_size, target.decoder.hidden_size),
        ("vocabulary size", vocab_size, target.vocab_size),
        ("layer count", layers, target_layers),
    ]
    problems = [
        f"it reads the output of layer {tap}, and the target's layers are 0 to {target_layers - 1}"
        for tap in drafter.taps
        if not 0 <= tap < target_layers
    ]
    if drafter.mask_token >= target.vocab_size:
        problems.append(f"its mask token {drafter.mask_token} lies outside the vocabulary of {target.vocab_size}")
    refuse_misfit(drafter.checkpoint.source, target, expectations, problems)
