"""Builds the spec of the target model, first from its config and then from its weights."""

from dataclasses import replace

from pydantic import AliasChoices, Field

from ampflash.checkpoints.decoder import WHAT_RUNS
from ampflash.checkpoints.experts import per_expert, refuse_unread_experts
from ampflash.checkpoints.families import FAMILIES
from ampflash.checkpoints.quantization import read_quantization
from ampflash.checkpoints.source import ModelSource
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse
from ampflash.specs import Checkpoint, TargetSpec

# The prefixes that the decoder's tensor names may have. Each is tried in turn, because tools that convert checkpoints
# rename the tensors, and the config does not say how.
_PREFIXES = ("model.language_model.", "language_model.model.", "model.", "")


class Outline(Schema):
    model_type: str
    architectures: list[str] = []
    dtype: str = Field(default="bfloat16", validation_alias=AliasChoices("dtype", "torch_dtype"))  # for the log only
    text_config: Json = {}
    tie_word_embeddings: bool | None = None


def read_target(source: ModelSource, config: Json) -> TargetSpec:
    """Builds the target model's spec from its config alone. `with_target_weights` adds the weights."""
    outline = parse(Outline, config, source.config_origin)
    name = outline.architectures[0] if outline.architectures else outline.model_type
    generates = not outline.architectures or name.endswith(("ForCausalLM", "ForConditionalGeneration"))
    multimodal = any(f"{outline.model_type}_text" in row.configs for row in FAMILIES.values())
    text_type = f"{outline.model_type}_text" if multimodal else outline.model_type
    families = (key for key, row in FAMILIES.items() if text_type in row.configs)
    if not generates or (family := next(families, None)) is None:
        raise StartupError(
            f"{source.name} is a {name} (model_type {outline.model_type}), which ampflash does not implement. "
            f"{WHAT_RUNS}"
        )
    checkpoint = Checkpoint(source=source.name, tensors=None, quantization=read_quantization(source, config))
    text = parse(
        FAMILIES[family].configs[text_type], outline.text_config if multimodal else config, source.config_origin
    )
    target = text.target(source.config_origin, checkpoint, family, "model.language_model." if multimodal else "model.")
    return target if outline.tie_word_embeddings is None else replace(target, tied_head=outline.tie_word_embeddings)


def with_target_weights(target: TargetSpec, source: ModelSource) -> TargetSpec:
    tensors = per_expert(source.tensors(), source.name)
    names = {tensor.name for tensor in tensors}
    prefix = next((prefix for prefix in _PREFIXES if f"{prefix}embed_tokens.weight" in names), target.decoder.prefix)
    refuse_unread_experts(tensors, target.decoder, source.name)
    return replace(
        target, checkpoint=replace(target.checkpoint, tensors=tensors), decoder=replace(target.decoder, prefix=prefix)
    )
