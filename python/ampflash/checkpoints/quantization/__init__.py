"""Reads a checkpoint's quantization config. A scheme that the engine cannot run is refused by name."""

import re

from ampflash.checkpoints.gguf.tensor_types import is_in_blocks
from ampflash.checkpoints.quantization.auto_round import AutoRound
from ampflash.checkpoints.quantization.awq import Awq
from ampflash.checkpoints.quantization.compressed_tensors import CompressedTensors
from ampflash.checkpoints.quantization.fp8 import Fp8
from ampflash.checkpoints.quantization.gptq import Gptq
from ampflash.checkpoints.quantization.modules import Layers
from ampflash.checkpoints.quantization.settings import Settings, UnsupportedError
from ampflash.checkpoints.source import ModelSource, Section
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse
from ampflash.specs import Checkpoint, Quantization

_METHODS: dict[str, type[Settings]] = {
    "auto-round": AutoRound,
    "intel/auto-round": AutoRound,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
}


class _Method(Schema):
    quant_method: str


def is_quantized(checkpoint: Checkpoint) -> bool:
    return checkpoint.quantization is not None or any(map(is_in_blocks, checkpoint.tensors or ()))


def read_quantization(source: ModelSource, config: Json) -> Quantization | None:
    inline = config.get("quantization_config")
    found = Section(inline, source.config_origin) if inline else source.quantization_config()
    if found is None:
        return None
    origin = f"{found.origin} (quantization)"
    method = parse(_Method, found.content, origin).quant_method
    try:
        kind = _METHODS.get(method.lower().replace("_", "-"))
        if kind is None:
            raise UnsupportedError(f"the method {method}")
        settings = parse(kind, found.content, origin)
        packing, usual = settings.packing(), settings.scheme()
        layers = parse(Layers, config, source.config_origin)
        schemes = [(name, settings.scheme_of(full_name)) for name, full_name in layers.modules()]
    except re.error as error:
        raise StartupError(f"{origin}: {error.pattern!r} is no regular expression: {error}.") from None
    except UnsupportedError as scheme:
        raise StartupError(
            f"{source.name} is quantized with {scheme}, which is not supported. Use a checkpoint of int4, int8, FP8 or "
            "16-bit weights, such as an AutoRound or AWQ release of the same model."
        ) from None
    exceptions = tuple(
        (alike, own)
        for name, own in schemes
        if own != (usual if name.startswith("layers.") else None)
        for alike in layers.alike(name)
    )
    return Quantization(packing=packing, scheme=usual, exceptions=exceptions)
