"""Reads a checkpoint's quantization config. A scheme that the engine cannot run is refused by name."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Protocol

from pydantic import AliasChoices, Field

from ampflash.checkpoints.folder import ModelFolder
from ampflash.engine.specs import Quantization, Scheme
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse

_Packing = Literal["gptq", "gptq_v2", "awq", "compressed_tensors"]
_GroupSize = Annotated[int, Field(ge=-1, le=2**24)]
_BlockSide = Annotated[int, Field(ge=1, le=2**24)]

_AUTO_ROUND_PACKINGS: dict[str, _Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}
_LAYER_MODULES = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
_MOST_LAYERS = 1024
# Some configs list hundreds of plain names, which would take seconds to compile.
_PATTERN_SIGNS = re.compile(r"[^\w.]")


class _Unsupported(Exception):
    """Names the scheme."""


class _Settings(Protocol):
    def packing(self) -> _Packing:
        """Raises _Unsupported for any scheme of the config, whichever modules it is for."""

    def scheme(self) -> Scheme: ...

    def scheme_of(self, module: str) -> Scheme | None: ...


def _integers(tool: str, bits: int, group_size: int, symmetric: bool, act_order: bool = False) -> Scheme:
    if bits not in (4, 8):
        raise _Unsupported(f"{tool}'s {bits}-bit int weights")
    return Scheme(
        codec="int4" if bits == 4 else "int8", group_size=group_size, symmetric=symmetric, act_order=act_order
    )


class _Method(Schema):
    quant_method: str


class _Override(Schema):
    bits: int | None = None
    group_size: _GroupSize | None = None
    sym: bool | None = None
    data_type: str | None = None
    act_bits: int | None = None
    desc_act: bool | None = None


class _AutoRound(Schema):
    bits: int
    group_size: _GroupSize
    sym: bool
    data_type: str = "int"
    act_bits: int = 16
    packing_format: str = "auto_round:auto_gptq"
    extra_config: dict[str, _Override] = {}

    def packing(self) -> _Packing:
        schemes = [self.scheme(), *map(self._overridden, self.extra_config)]
        packing = _AUTO_ROUND_PACKINGS.get(self.packing_format)
        if packing is None:
            raise _Unsupported(f"AutoRound's packing {self.packing_format}")
        if packing == "awq" and any(scheme and scheme.codec != "int4" for scheme in schemes):
            raise _Unsupported("8-bit weights in AWQ's packing")
        return packing

    def scheme(self) -> Scheme:
        if self.data_type not in ("int", "int_sym", "int_asym"):
            raise _Unsupported(f"AutoRound's {self.bits}-bit {self.data_type} weights")
        if self.act_bits < 16:
            raise _Unsupported(f"AutoRound's {self.act_bits}-bit activations")
        return _integers("AutoRound", self.bits, self.group_size, self.sym)

    def scheme_of(self, module: str) -> Scheme | None:
        if module in self.extra_config:
            return self._overridden(module)
        for pattern in self.extra_config:
            if re.search(pattern, module) if _PATTERN_SIGNS.search(pattern) else pattern in module:
                return self._overridden(pattern)
        return self.scheme() if "layers." in module else None

    def _overridden(self, pattern: str) -> Scheme | None:
        own = self.model_copy(update=self.extra_config[pattern].model_dump(exclude_none=True))
        try:
            return None if own.bits >= 16 else own.scheme()
        except _Unsupported as scheme:
            raise _Unsupported(f"{scheme} for {pattern}") from None


class _Gptq(Schema):
    bits: int
    group_size: _GroupSize = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    layout: str = Field(default="gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    dynamic: dict[str, _Override | bool] = {}
    adapter: Json = {}
    rotation: str = ""

    def packing(self) -> _Packing:
        if self.is_marlin_format or self.layout not in ("gptq", "gptq_v2"):
            raise _Unsupported(f"GPTQ's format {'marlin' if self.is_marlin_format else self.layout}")
        if self.pack_dtype != "int32":
            raise _Unsupported(f"GPTQ's pack_dtype {self.pack_dtype}")
        if self.adapter or self.rotation:
            raise _Unsupported(f"GPTQModel's {'adapter' if self.adapter else 'rotation'}")
        for pattern in self.dynamic:
            self._overridden(pattern)
        return "gptq" if self.layout == "gptq" else "gptq_v2"

    def scheme(self) -> Scheme:
        scattered = self.desc_act and not self.static_groups and self.group_size > 0
        return _integers("GPTQ", self.bits, self.group_size, self.sym, scattered)

    def scheme_of(self, module: str) -> Scheme | None:
        if "layers." not in module and not (module == "lm_head" and self.lm_head):
            return None
        for pattern in self.dynamic:
            if re.match(pattern.removeprefix("+:").removeprefix("-:"), module):
                return self._overridden(pattern)
        return self.scheme()

    def _overridden(self, pattern: str) -> Scheme | None:
        override = self.dynamic[pattern]
        if pattern.startswith("-:") or override is False:
            return None
        return self.model_copy(update={} if override is True else override.model_dump(exclude_none=True)).scheme()


class _Awq(Schema):
    bits: int
    group_size: _GroupSize
    zero_point: bool = True
    layout: str = Field(default="gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format"))
    backend: str = ""
    modules_to_not_convert: list[str] = []

    def packing(self) -> _Packing:
        if self.layout.lower() != "gemm" or self.backend == "llm-awq":
            raise _Unsupported(f"AWQ's version {self.backend if self.backend == 'llm-awq' else self.layout}")
        if self.bits != 4:
            raise _Unsupported(f"AWQ's {self.bits}-bit int weights")
        return "awq"

    def scheme(self) -> Scheme:
        return Scheme(group_size=self.group_size, symmetric=not self.zero_point)

    def scheme_of(self, module: str) -> Scheme | None:
        return None if _is_left_out(module, self.modules_to_not_convert) else self.scheme()


class _Fp8(Schema):
    fmt: str = "e4m3"
    weight_block_size: tuple[_BlockSide, _BlockSide] | None = None
    ignored_layers: list[str] = []
    modules_to_not_convert: list[str] = []

    def packing(self) -> _Packing:
        if self.fmt != "e4m3":
            raise _Unsupported(f"FP8's format {self.fmt}")
        return "compressed_tensors"

    def scheme(self) -> Scheme:
        outputs, inputs = self.weight_block_size or (1, -1)
        return Scheme(codec="fp8", group_size=inputs, block_outputs=outputs)

    def scheme_of(self, module: str) -> Scheme | None:
        return None if _is_left_out(module, self.ignored_layers + self.modules_to_not_convert) else self.scheme()


def _is_left_out(module: str, fragments: list[str]) -> bool:
    """Published lists name Gemma's layers with and without the multimodal wrapper."""
    names = (module, module.replace("language_model.", ""))
    return "layers." not in module or any(fragment in name for fragment in fragments for name in names)


class _Weights(Schema):
    num_bits: int
    type: str = "int"
    symmetric: bool = True
    strategy: str = "group"
    group_size: _GroupSize = -1
    block_structure: tuple[_BlockSide, _BlockSide] = (128, 128)
    actorder: str | bool = False


class _Group(Schema):
    """Its input_activations go unread: activations keep 16 bits."""

    targets: list[str] = ["Linear"]
    weights: _Weights | None = None
    format: str | None = None

    def scheme(self, default_format: str) -> Scheme:
        weights, layout = self.weights, self.format or default_format
        if weights is None:
            raise _Unsupported("a compressed-tensors group that has no weights")
        codec: Literal["int4", "int8", "fp8"]
        match layout, weights.type, weights.num_bits:
            case "pack-quantized", "int", 4:
                codec = "int4"
            case "pack-quantized" | "int-quantized" | "naive-quantized", "int", 8:
                codec = "int8"
            case "float-quantized" | "naive-quantized", "float", 8 if weights.symmetric:
                codec = "fp8"
            case _:
                raise _Unsupported(f"compressed-tensors' {weights.num_bits}-bit {weights.type} weights ({layout})")
        blocks = {"group": (1, weights.group_size), "channel": (1, -1)}
        if weights.symmetric:
            blocks |= {"tensor": (1, -1), "block": weights.block_structure}
        if weights.strategy not in blocks:
            asymmetric = "" if weights.symmetric else "asymmetric "
            raise _Unsupported(f"compressed-tensors' {asymmetric}{weights.strategy} strategy")
        return Scheme(
            codec=codec,
            group_size=blocks[weights.strategy][1],
            symmetric=weights.symmetric,
            act_order=weights.actorder in (True, "group", "dynamic"),
            block_outputs=blocks[weights.strategy][0],
        )


class _CompressedTensors(Schema):
    format: str
    config_groups: dict[str, _Group] = {}
    ignore: list[str] = []
    transform_config: Json = {}
    sparsity_config: Json = {}

    def packing(self) -> _Packing:
        if self.transform_config:
            raise _Unsupported("compressed-tensors' rotations (transform_config)")
        if self.sparsity_config.get("format", "dense") != "dense":
            raise _Unsupported(f"compressed-tensors' sparse format {self.sparsity_config['format']}")
        if not [group.scheme(self.format) for group in self.config_groups.values()]:
            raise _Unsupported("a compressed-tensors config that has no config_groups")
        return "compressed_tensors"

    def scheme(self) -> Scheme:
        return next(iter(self.config_groups.values())).scheme(self.format)

    def scheme_of(self, module: str) -> Scheme | None:
        def is_named(targets: list[str]) -> bool:
            return module in targets or any(re.match(each[3:], module) for each in targets if each.startswith("re:"))

        if is_named(self.ignore):
            return None
        groups = self.config_groups.values()
        by_name = [group for group in groups if is_named(group.targets)]
        by_class = [group for group in groups if "Linear" in group.targets]
        return next((group.scheme(self.format) for group in by_name + by_class), None)


class _Depth(Schema):
    num_hidden_layers: int = 0


class _Layers(_Depth):
    text_config: _Depth | None = None
    transformer_layer_config: _Depth | None = None
    dflash_config: Json = {}

    def modules(self) -> Iterator[tuple[str, str]]:
        """The engine's name of each linear module, and the quantizer's."""
        is_drafter = self.transformer_layer_config or self.dflash_config
        prefix = "model.language_model." if self.text_config else "" if is_drafter else "model."
        layers = (self.text_config or self.transformer_layer_config or self).num_hidden_layers
        for layer in range(min(layers, _MOST_LAYERS)):
            for module in _LAYER_MODULES:
                yield f"layers.{layer}.{module}", f"{prefix}layers.{layer}.{module}"
        yield "lm_head", "lm_head"
        if is_drafter:
            yield "fc", "fc"


_METHODS: dict[str, type[_Settings]] = {
    "auto-round": _AutoRound,
    "intel/auto-round": _AutoRound,
    "compressed-tensors": _CompressedTensors,
    "gptq": _Gptq,
    "awq": _Awq,
    "fp8": _Fp8,
}


def _find_settings(folder: ModelFolder, config: Json) -> tuple[str, Json] | None:
    if settings := config.get("quantization_config"):
        return "config.json", settings
    if settings := folder.optional_json("quantization_config.json"):
        return "quantization_config.json", settings
    if settings := folder.optional_json("quantize_config.json"):
        return "quantize_config.json", {"quant_method": "gptq"} | settings
    return None


def read_quantization(folder: ModelFolder, config: Json) -> Quantization | None:
    found = _find_settings(folder, config)
    if found is None:
        return None
    source = f"{folder.describe(found[0])} (quantization)"
    method = parse(_Method, found[1], source).quant_method
    try:
        kind = _METHODS.get(method.lower().replace("_", "-"))
        if kind is None:
            raise _Unsupported(f"the method {method}")
        settings = parse(kind, found[1], source)
        packing, usual = settings.packing(), settings.scheme()
        modules = parse(_Layers, config, folder.describe("config.json")).modules()
        schemes = [(name, settings.scheme_of(full_name)) for name, full_name in modules]
    except re.error as error:
        raise StartupError(f"{source}: {error.pattern!r} is no regular expression: {error}.") from None
    except _Unsupported as scheme:
        raise StartupError(
            f"{folder.name} is quantized with {scheme}, which is not supported. Use a checkpoint of int4, int8, FP8 or "
            "16-bit weights, such as Intel/gemma-4-31B-it-int4-AutoRound."
        ) from None
    exceptions = tuple((name, own) for name, own in schemes if own != (usual if name.startswith("layers.") else None))
    return Quantization(packing=packing, scheme=usual, exceptions=exceptions)
