"""The dataclasses that describe models, settings and requests to the C++ engine.

src/bindings reads them by field name.
"""

from ampflash.specs.engine import AutotuneSpec, DiskCacheSpec, EngineSpec, Request
from ampflash.specs.models import (
    AssistantSpec,
    DecoderSpec,
    DFlashSpec,
    LayerSpec,
    ModelDrafterSpec,
    MtpSpec,
    PromptLookupSpec,
    TargetSpec,
)
from ampflash.specs.weights import Checkpoint, Quantization, Scheme, StoredTensor

__all__ = [
    "AssistantSpec",
    "AutotuneSpec",
    "Checkpoint",
    "DFlashSpec",
    "DecoderSpec",
    "DiskCacheSpec",
    "EngineSpec",
    "LayerSpec",
    "ModelDrafterSpec",
    "MtpSpec",
    "PromptLookupSpec",
    "Quantization",
    "Request",
    "Scheme",
    "StoredTensor",
    "TargetSpec",
]
