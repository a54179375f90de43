"""What the readers of the different vision towers share."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from pydantic import ConfigDict

from ampflash.checkpoints.source import ModelSource
from ampflash.schema import Json, Schema, parse
from ampflash.specs import Checkpoint, StoredTensor, TargetSpec
from ampflash.specs.vision import VisionSpec

logger = logging.getLogger(__name__)

Tensors = dict[str, StoredTensor]


class ProcessorSettings(Schema):
    """The base for an image processor's settings, stored or from --mm-processor-kwargs."""

    model_config = ConfigDict(extra="allow")


_Parsed = TypeVar("_Parsed")
_Settings = TypeVar("_Settings", bound=ProcessorSettings)


@dataclass(frozen=True)
class VisionInputs:
    """Everything from which a VisionSpec is made."""

    source: ModelSource
    config: Json
    target: TargetSpec
    processor_kwargs: Json
    max_images: int

    @property
    def checkpoint(self) -> Checkpoint:
        return replace(self.target.checkpoint, quantization=None)

    def parsed_config(self, kind: type[_Parsed]) -> _Parsed:
        return parse(kind, self.config, self.source.config_origin)

    def stored_settings(self, kind: type[_Settings]) -> _Settings:
        return parse(kind, *self.source.image_processor_config())

    def given_settings(self, kind: type[_Settings]) -> _Settings:
        given = parse(kind, self.processor_kwargs, "--mm-processor-kwargs")
        if given.model_extra:
            logger.info("These keys of --mm-processor-kwargs have no effect here: %s.", ", ".join(given.model_extra))
        return given


@dataclass(frozen=True, kw_only=True)
class TowerKind:
    spec: type  # the class of VisionSpec.tower
    read: Callable[[VisionInputs], VisionSpec | None]  # returns None if the config needs an unimplemented feature
    long_name: re.Pattern[str]  # matches the tower's tensors; its one group is a tensor's short name
    key_tensors: frozenset[str]  # short names; if one is missing, the checkpoint was saved without its tower
    # Splits or reshapes the tensors for which `flattened` is not enough, by changing the dict in place. Returns the
    # spec, updated with anything that only the tensors' shapes reveal.
    adapt: Callable[[VisionSpec, Tensors], VisionSpec] = lambda vision, _: vision


def flattened(tensor: StoredTensor) -> StoredTensor:
    """Views a scalar as a vector, and a convolution's weights as a matrix."""
    shape = tensor.shape
    return replace(tensor, shape=(shape[0], math.prod(shape[1:])) if len(shape) > 2 else shape or (1,))
