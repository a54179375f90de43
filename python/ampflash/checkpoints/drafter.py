"""Identifies a drafter's kind from its config."""

import os
from dataclasses import dataclass, replace

from pydantic import AliasPath, Field

from ampflash.checkpoints.assistant import read_assistant
from ampflash.checkpoints.dflash import SUGGESTION, read_dflash, with_dflash_tensors
from ampflash.checkpoints.mtp import read_mtp, with_mtp_weights
from ampflash.checkpoints.quantization import read_quantization
from ampflash.checkpoints.source import ModelSource
from ampflash.checkpoints.target import read_target
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse
from ampflash.specs import Checkpoint, DFlashSpec, ModelDrafterSpec, MtpSpec, TargetSpec

_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")


class _Identity(Schema):
    architectures: list[str] = []
    model_type: str = ""
    speculators_model_type: str = ""
    dflash_config: Json | None = None
    verifier: str | None = Field(
        default=None, validation_alias=AliasPath("speculators_config", "verifier", "name_or_path")
    )


@dataclass(frozen=True)
class Drafter:
    """A drafter known only from its config: `spec` does not list the stored weights yet."""

    spec: ModelDrafterSpec
    source: ModelSource
    vocab_size: int

    def with_weights(self) -> ModelDrafterSpec:
        if isinstance(self.spec, MtpSpec):
            return with_mtp_weights(self.spec, self.source)
        tensors = self.source.tensors()
        if isinstance(self.spec, DFlashSpec):
            return with_dflash_tensors(self.spec, tensors, self.vocab_size)
        return replace(self.spec, checkpoint=replace(self.spec.checkpoint, tensors=tensors))


def is_drafter(source: ModelSource, config: Json) -> bool:
    identity = parse(_Identity, config, source.config_origin)
    is_dflash = bool(identity.speculators_model_type) or identity.dflash_config is not None
    return is_dflash or identity.model_type in _ASSISTANTS


def find_target(source: ModelSource, config: Json) -> str:
    """Returns the target model that a `speculators` drafter's config names.

    If a model folder of that name lies beside the drafter's folder, returns that folder's path instead.
    """
    name = parse(_Identity, config, source.config_origin).verifier
    if name is None:
        raise StartupError(
            f"{source.name} is a drafter, and its config names no target. Pass the target as --model, and the "
            f"""drafter as --speculative-config '{{"model": "{source.name}"}}'."""
        )
    parent = source.path.absolute().parent
    beside = (parent / name, parent / name.rstrip("/").rpartition("/")[2])
    # os.path.exists, because Path.exists would raise if the name is an unreadable path such as /root/...
    return next((str(path) for path in beside if os.path.exists(path / "config.json")), name)  # noqa: PTH110


def refuse_other_drafters(source: ModelSource, config: Json) -> None:
    identity = parse(_Identity, config, source.config_origin)
    if identity.speculators_model_type not in ("", "dflash", "dflash2", "dspark"):
        kind = f"a drafter of the kind {identity.speculators_model_type}"
    elif not identity.speculators_model_type and "markov_rank" in config | (identity.dflash_config or {}):
        kind = "a DSpark drafter that is not in speculators' format"
    elif not is_drafter(source, config):
        kind = f"a {next(iter(identity.architectures), 'model')} with no DFlash settings"
    elif source.has("mask_embedding.pt"):
        kind = "a drafter with a mask_embedding.pt"
    else:
        return
    raise StartupError(f"{source.name} is {kind}, which ampflash cannot draft with. {SUGGESTION}")


def read_own_mtp(source: ModelSource, config: Json, target: TargetSpec) -> Drafter:
    """Reads the target's own MTP layer as a drafter. `source` and `config` are the target's."""
    return Drafter(read_mtp(source.config_origin, config, target, target), source, target.vocab_size)


def read_drafter(source: ModelSource, target: TargetSpec, *, wants_mtp: bool = False) -> Drafter:
    """Reads a drafter. With `wants_mtp`, the source may also be a whole Qwen3.5 model, whose MTP layer is then used."""
    config = source.config()
    if wants_mtp and not is_drafter(source, config):
        spec = read_mtp(source.config_origin, config, read_target(source, config), target)
        return Drafter(spec, source, target.vocab_size)
    refuse_other_drafters(source, config)
    checkpoint = Checkpoint(source=source.name, tensors=None, quantization=read_quantization(source, config))
    read = read_assistant if config.get("model_type") in _ASSISTANTS else read_dflash
    return Drafter(read(source.config_origin, config, checkpoint, target), source, target.vocab_size)
