"""Reads a checkpoint's quantization config. A scheme that the engine cannot run is refused by name."""

from typing import Any, Literal

from pydantic import Field

from ampflash.checkpoints.folder import ModelFolder
from ampflash.engine.specs import Quantization
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse

_AUTO_ROUND_PACKINGS: dict[str, Literal["gptq", "gptq_v2", "awq"]] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}


class _Unsupported(Exception):
    """Names the scheme."""


class _Method(Schema):
    quant_method: str


class _AutoRound(Schema):
    bits: int
    group_size: int = Field(ge=-1, le=2**24)
    sym: bool
    data_type: str = "int"
    act_bits: int = 16
    packing_format: str = "auto_round:auto_gptq"
    extra_config: dict[str, Json] = {}


class _Weights(Schema):
    num_bits: int
    type: str = "int"
    symmetric: bool = True
    strategy: str = "group"
    group_size: int = Field(default=-1, ge=-1, le=2**24)
    actorder: str | bool = False


class _Group(Schema):
    weights: _Weights | None = None
    input_activations: Json = {}
    format: str | None = None


class _CompressedTensors(Schema):
    format: str
    config_groups: dict[str, _Group]
    transform_config: Json = {}
    sparsity_config: Json = {}


def read_quantization(folder: ModelFolder, config: Json) -> Quantization | None:
    file, settings = "config.json", config.get("quantization_config")
    if not settings:
        file, settings = "quantization_config.json", folder.optional_json("quantization_config.json")
    if not settings:
        return None
    source = f"{folder.describe(file)} (quantization)"
    method = parse(_Method, settings, source).quant_method
    try:
        match method.lower().replace("_", "-"):
            case "auto-round" | "intel/auto-round":
                return _auto_round(parse(_AutoRound, settings, source))
            case "compressed-tensors":
                return _compressed_tensors(parse(_CompressedTensors, settings, source))
        raise _Unsupported(f"the method {method}")
    except _Unsupported as scheme:
        raise StartupError(
            f"{folder.name} is quantized with {scheme}, which is not supported. Use an AutoRound or "
            "compressed-tensors int4 checkpoint, such as Intel/gemma-4-31B-it-int4-AutoRound, or 16-bit weights."
        ) from None


def _auto_round(config: _AutoRound) -> Quantization:
    if (config.data_type, config.bits) != ("int", 4):
        raise _Unsupported(f"AutoRound's {config.bits}-bit {config.data_type} weights")
    if config.act_bits < 16:
        raise _Unsupported(f"AutoRound's {config.act_bits}-bit activations")
    if config.packing_format not in _AUTO_ROUND_PACKINGS:
        raise _Unsupported(f"AutoRound's packing {config.packing_format}")
    shared: dict[str, Any] = config.model_dump(include={"bits", "group_size", "sym", "data_type"})
    for module, override in config.extra_config.items():
        differences = {key: override[key] for key, value in shared.items() if override.get(key, value) != value}
        if differences and override.get("bits") not in (16, 32):
            raise _Unsupported(f"mixed AutoRound settings ({module} has {differences})")
    return Quantization(
        packing=_AUTO_ROUND_PACKINGS[config.packing_format], group_size=config.group_size, symmetric=config.sym
    )


def _compressed_tensors(config: _CompressedTensors) -> Quantization:
    if config.transform_config:
        raise _Unsupported("compressed-tensors' rotations (transform_config)")
    if config.sparsity_config.get("format", "dense") != "dense":
        raise _Unsupported(f"compressed-tensors' sparse format {config.sparsity_config['format']}")
    schemes = {_group_scheme(group, config.format) for group in config.config_groups.values()}
    if len(schemes) != 1:
        raise _Unsupported(f"{len(schemes)} different compressed-tensors schemes")
    return schemes.pop()


def _group_scheme(group: _Group, default_format: str) -> Quantization:
    weights, layout = group.weights, group.format or default_format
    if weights is None:
        raise _Unsupported("a compressed-tensors group that has no weights")
    if (layout, weights.type, weights.num_bits) != ("pack-quantized", "int", 4):
        raise _Unsupported(f"compressed-tensors' {weights.num_bits}-bit {weights.type} weights ({layout})")
    if group.input_activations:
        raise _Unsupported("compressed-tensors' quantized activations")
    if weights.strategy not in ("group", "channel"):
        raise _Unsupported(f"compressed-tensors' {weights.strategy} strategy")
    if weights.actorder in (True, "group", "dynamic"):
        raise _Unsupported("compressed-tensors' activation order (actorder: group)")
    group_size = weights.group_size if weights.strategy == "group" else -1
    return Quantization(packing="compressed_tensors", group_size=group_size, symmetric=weights.symmetric)
