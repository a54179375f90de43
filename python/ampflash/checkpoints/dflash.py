"""Describes a DFlash drafter, from z-lab's flat config or speculators' nested one."""

import os
from dataclasses import dataclass, replace

from pydantic import AliasChoices, AliasPath, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ampflash.checkpoints.decoder import Count, DecoderConfig, LayerType, Size
from ampflash.checkpoints.folder import ModelFolder
from ampflash.checkpoints.quantization import read_quantization
from ampflash.checkpoints.safetensors import list_tensors
from ampflash.engine.specs import Checkpoint, DFlashSpec, TargetSpec
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse

_USE_DFLASH = "Use a DFlash drafter, such as z-lab/gemma-4-31B-it-DFlash for Gemma-4-31B."
_MODULES = {"fc", "hidden_norm", "norm", "layers", "embed_tokens", "lm_head", "d2t", "t2d"}
_LAYER_MODULES = {"input_layernorm", "post_attention_layernorm", "self_attn", "mlp"}


class _Identity(Schema):
    architectures: list[str] = []
    model_type: str = ""
    speculators_model_type: str = ""
    dflash_config: Json | None = None
    verifier: str | None = Field(
        default=None, validation_alias=AliasPath("speculators_config", "verifier", "name_or_path")
    )


class _Flat(Schema):
    """The top level with `dflash_config` laid over it, since keys have moved from one to the other."""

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


@dataclass(frozen=True)
class Drafter:
    """A drafter as its config describes it, with random weights."""

    spec: DFlashSpec
    folder: ModelFolder
    head_size: int

    def with_weights(self) -> DFlashSpec:
        """The tensors, not the repository's name, say whether it has an embedding and a head of its own."""
        tensors = list_tensors(self.folder)
        paths = [tensor.name.split(".") for tensor in tensors]
        for path in paths:
            if path[0] not in _MODULES or (path[0] == "layers" and _LAYER_MODULES.isdisjoint(path[2:3])):
                raise StartupError(
                    f"{self.folder.name} holds {'.'.join(path)}, which no plain DFlash drafter has. {_USE_DFLASH}"
                )
        modules = {path[0] for path in paths}
        return replace(
            self.spec,
            checkpoint=replace(self.spec.checkpoint, tensors=tensors),
            own_embedding="embed_tokens" in modules,
            own_head_size=self.head_size if "lm_head" in modules else 0,
        )


def is_drafter(folder: ModelFolder, config: Json) -> bool:
    identity = parse(_Identity, config, folder.describe("config.json"))
    return bool(identity.speculators_model_type) or identity.dflash_config is not None


def find_target(folder: ModelFolder, config: Json) -> str:
    """The model that a speculators drafter names: a folder beside the drafter if there is one, else as written."""
    name = parse(_Identity, config, folder.describe("config.json")).verifier
    if name is None:
        raise StartupError(
            f"{folder.name} is a drafter, and its config names no target. Pass the target as --model, and the "
            f"""drafter as --speculative-config '{{"model": "{folder.name}"}}'."""
        )
    parent = folder.path.absolute().parent
    beside = (parent / name, parent / name.rstrip("/").rpartition("/")[2])
    # The name is often a path on the trainer's machine, such as /root/..., on which Path.exists would raise.
    return next((str(path) for path in beside if os.path.exists(path / "config.json")), name)  # noqa: PTH110


def refuse_other_drafters(folder: ModelFolder, config: Json) -> None:
    identity = parse(_Identity, config, folder.describe("config.json"))
    labels = " ".join([*identity.architectures, identity.model_type, identity.speculators_model_type]).lower()
    keys = config.keys() | (identity.dflash_config or {}).keys()
    if "dflash2" in labels or "selector_rank" in keys:
        kind = "a DFlash2 drafter"
    elif "dspark" in labels or "markov_rank" in keys:
        kind = "a DSpark drafter"
    elif "assistant" in labels or "mtp" in labels:
        kind = "an assistant (MTP) drafter"
    elif identity.speculators_model_type not in ("", "dflash"):
        kind = f"a drafter of the kind {identity.speculators_model_type}"
    elif not is_drafter(folder, config):
        kind = f"a {next(iter(identity.architectures), 'model')} with no DFlash settings"
    elif folder.has("mask_embedding.pt"):
        kind = "a drafter with a mask_embedding.pt"
    else:
        return
    raise StartupError(f"{folder.name} is {kind}, which ampflash cannot draft with. {_USE_DFLASH}")


def read_drafter(folder: ModelFolder, target: TargetSpec) -> Drafter:
    config = folder.config()
    refuse_other_drafters(folder, config)
    checkpoint = Checkpoint(source=folder.name, tensors=None, quantization=read_quantization(folder, config))
    read = _read_nested if config.get("speculators_model_type") else _read_flat
    return read(folder, config, checkpoint, target)


def _read_flat(folder: ModelFolder, config: Json, checkpoint: Checkpoint, target: TargetSpec) -> Drafter:
    source = folder.describe("config.json")
    body = parse(DecoderConfig, config, source)
    flat = parse(_Flat, config | config["dflash_config"], source)
    causal: dict[LayerType, bool] = {
        "sliding_attention": flat.is_causal is not False,
        "full_attention": flat.is_causal is True,
    }
    # No key of z-lab's Gemma drafters says whether they were trained on the target's scaled embedding.
    scales = (flat.input_embedding_scale,) if flat.input_embedding_scale else (target.embedding_scale, 1.0)
    spec = DFlashSpec(
        checkpoint=checkpoint,
        decoder=body.decoder(source, family="qwen3", prefix="", causal=causal),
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
    return Drafter(spec, folder, head_size=body.vocab_size)


def _read_nested(folder: ModelFolder, config: Json, checkpoint: Checkpoint, target: TargetSpec) -> Drafter:
    source = folder.describe("config.json")
    nested = parse(_Nested, config, source)
    body = nested.transformer_layer_config
    causal: dict[LayerType, bool] = {"sliding_attention": not nested.sliding_window_non_causal, "full_attention": False}
    first_draft_row = 0 if nested.sample_from_anchor else 1
    head_size = nested.draft_vocab_size or body.vocab_size
    reduced = head_size < body.vocab_size  # the released drafters store a head and an embedding only then
    spec = DFlashSpec(
        checkpoint=checkpoint,
        decoder=body.decoder(source, family="qwen3", prefix="", causal=causal),
        taps=tuple(layer - 1 for layer in nested.aux_hidden_state_layer_ids),  # these ids name a layer's input
        block_size=nested.block_size,
        first_draft_row=first_draft_row,
        depth=nested.speculative_tokens or nested.block_size - first_draft_row,
        mask_token=nested.mask_token_id,
        own_embedding=reduced,
        own_head_size=head_size if reduced else 0,
        embedding_scales=(1.0,),
    )
    _check_fit(spec, target, vocab_size=body.vocab_size, tapped_size=nested.target_hidden_size)
    return Drafter(spec, folder, head_size)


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
        f"it needs a {what} of {wanted}, and the target's is {actual}"
        for what, wanted, actual in expectations
        if wanted not in (None, actual)
    ]
    problems += [
        f"it reads the output of layer {tap}, and the target's layers are 0 to {target_layers - 1}"
        for tap in drafter.taps
        if not 0 <= tap < target_layers
    ]
    if drafter.mask_token >= target.vocab_size:
        problems.append(f"its mask token {drafter.mask_token} lies outside the vocabulary of {target.vocab_size}")
    if problems:
        raise StartupError(
            f"The drafter {drafter.checkpoint.source} does not fit {target.checkpoint.source}: {problems[0]}. "
            "Use a drafter trained for this model, or leave out --speculative-config."
        )
