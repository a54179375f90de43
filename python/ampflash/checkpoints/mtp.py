"""Describes the multi-token prediction (MTP) layer of a Qwen3.5 checkpoint, a drafter that comes with its target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import AliasChoices, AliasPath, Field

from ampflash.checkpoints.experts import per_expert
from ampflash.checkpoints.fit import refuse_misfit
from ampflash.checkpoints.safetensors import read_header
from ampflash.checkpoints.source import ModelSource
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse
from ampflash.specs import MtpSpec, StoredTensor, TargetSpec

_DEFAULT_DEPTH = 8  # the default for num_speculative_tokens
# transformers does not load the MTP layer, so quantizers leave it out of the main weight files and copy it into one of
# these. model.safetensors.index.json does not always list that file.
_SIDE_FILES = ("model_mtp.safetensors", "model_extra_tensors.safetensors", "mtp.safetensors")
_KNOWN_TENSOR = "pre_fc_norm_hidden.weight"  # a file holds the MTP layer if it has this tensor
_ADVICE = 'Name a drafter as "model" in --speculative-config, or use "method": "ngram".'


class _MtpConfig(Schema):
    layers: int = Field(
        default=1,
        validation_alias=AliasChoices(AliasPath("text_config", "mtp_num_hidden_layers"), "mtp_num_hidden_layers"),
    )


def read_mtp(origin: str, config: Json, owner: TargetSpec, target: TargetSpec) -> MtpSpec:
    """Builds the spec from the config alone. `owner` is the model that holds the layer: usually the target itself."""
    layers = parse(_MtpConfig, config, origin).layers
    name = owner.checkpoint.source
    if owner.decoder.family != "qwen3_5" or layers == 0:
        raise StartupError(f"{name} has no MTP layer. {_ADVICE}")
    if layers != 1:
        raise StartupError(f"{name} has {layers} MTP layers, and ampflash runs only a single one. {_ADVICE}")
    refuse_misfit(
        name,
        target,
        [
            ("family", owner.decoder.family, target.decoder.family),
            ("hidden size", owner.decoder.hidden_size, target.decoder.hidden_size),
            ("vocabulary size", owner.vocab_size, target.vocab_size),
        ],
        [],
    )
    decoder = replace(owner.decoder, prefix="mtp.", layers=owner.decoder.layers[-1:])
    return MtpSpec(checkpoint=owner.checkpoint, decoder=decoder, depth=_DEFAULT_DEPTH)


def with_mtp_weights(spec: MtpSpec, source: ModelSource) -> MtpSpec:
    def candidates() -> Iterator[Sequence[StoredTensor]]:
        yield source.tensors()
        yield from (read_header(source.path / file) for file in _SIDE_FILES if source.has(file))

    for tensors in candidates():
        if known := next((each.name for each in tensors if each.name.endswith(f"mtp.{_KNOWN_TENSOR}")), None):
            prefix = known.removesuffix(_KNOWN_TENSOR)
            own = per_expert((tensor for tensor in tensors if tensor.name.startswith(prefix)), source.name)
            return replace(
                spec, checkpoint=replace(spec.checkpoint, tensors=own), decoder=replace(spec.decoder, prefix=prefix)
            )
    raise StartupError(
        f"{source.name} has no MTP layer: whatever converted it left out the tensors named mtp.*. {_ADVICE}"
    )
