"""What the C++ engine is told. It reads these fields by name (src/bindings)."""

from ampflash.engine.specs.engine import EngineSpec, Request, TrialSpec
from ampflash.engine.specs.models import DecoderSpec, DFlashSpec, LayerSpec, PromptLookupSpec, TargetSpec
from ampflash.engine.specs.weights import Checkpoint, Quantization, StoredTensor

__all__ = [
    "Checkpoint",
    "DFlashSpec",
    "DecoderSpec",
    "EngineSpec",
    "LayerSpec",
    "PromptLookupSpec",
    "Quantization",
    "Request",
    "StoredTensor",
    "TargetSpec",
    "TrialSpec",
]
