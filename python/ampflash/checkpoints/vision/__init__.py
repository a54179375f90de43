"""Describes a model's vision tower, from the config and then from the weights."""

import logging
from dataclasses import replace

from pydantic import NonNegativeInt

from ampflash.checkpoints.gguf.tensor_types import BY_NAME
from ampflash.checkpoints.source import ModelSource
from ampflash.checkpoints.vision import gemma4, qwen3_5
from ampflash.checkpoints.vision.reading import TowerKind, VisionInputs, flattened
from ampflash.options import EngineOptions
from ampflash.schema import Json, Schema, parse
from ampflash.specs import Checkpoint, TargetSpec
from ampflash.specs.vision import VisionSpec

logger = logging.getLogger(__name__)

_MOST_IMAGES = 64
# The floating-point types and GGUF's quantized types. A quantized tower in safetensors is not read, since it would need
# a quantization config of its own.
_READABLE_TYPES = BY_NAME.keys()
_KINDS: dict[str, TowerKind] = {
    "gemma4": gemma4.TOWER,
    "gemma4_unified": gemma4.PATCH_EMBEDDER,
    "qwen3_5": qwen3_5.TOWER,
    "qwen3_5_moe": qwen3_5.TOWER,
}


class _Limit(Schema):
    count: NonNegativeInt = _MOST_IMAGES


class _Limits(Schema):
    image: NonNegativeInt | _Limit = _MOST_IMAGES


def most_images(options: EngineOptions) -> int:
    """How many images a request may hold. 0 if only text is to be served."""
    limit = parse(_Limits, dict(options.limit_mm_per_prompt), "--limit-mm-per-prompt").image
    count = limit if isinstance(limit, int) else limit.count
    return 0 if options.language_model_only else count


def read_vision(source: ModelSource, config: Json, target: TargetSpec, options: EngineOptions) -> VisionSpec | None:
    """The vision spec, without weights (`with_vision_weights` adds them). None if only text is to be served."""
    max_images, kind = most_images(options), _KINDS.get(config["model_type"])
    if max_images == 0 or kind is None or config.get("vision_config") is None:
        return None
    vision = kind.read(VisionInputs(source, config, target, dict(options.mm_processor_kwargs), max_images))
    if vision is None or max((vision.image_token, *(vision.enclosing_tokens or ()))) >= target.vocab_size:
        logger.info("%s has a kind of vision tower that is not implemented; only text is served.", source.name)
        return None
    return vision


def with_vision_weights(vision: VisionSpec, stored: Checkpoint) -> VisionSpec | None:
    """Adds the tower's tensors under the engine's names. None if they are missing or not of `_READABLE_TYPES`."""
    kind = next(kind for kind in _KINDS.values() if isinstance(vision.tower, kind.spec))
    tensors = {
        match[1].replace(".linear.", ".").replace(".bias", "_bias"): tensor
        for tensor in stored.tensors or ()
        if (match := kind.long_name.fullmatch(tensor.name))
    }
    if not kind.key_tensors <= tensors.keys() or any(each.dtype not in _READABLE_TYPES for each in tensors.values()):
        logger.info("%s has no vision tower in floating point; only text is served.", stored.source)
        return None
    vision = kind.adapt(vision, tensors)
    renamed = tuple(replace(flattened(tensor), name=name) for name, tensor in tensors.items())
    return replace(vision, checkpoint=replace(vision.checkpoint, tensors=renamed))
